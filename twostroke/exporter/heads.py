"""Refuses a model that has a trained head which its bundle would not run.

Pretraining heads, poolers and the towers of other modalities are left out on purpose. Which tensors are a pretraining
head's is learnt from transformers' own classes for the model's config.
"""

import re
from collections.abc import Iterable

import torch
import transformers
from transformers import PreTrainedModel

from twostroke.errors import UnsupportedModelError
from twostroke.exporter.loading.kinds import without_weights

_STOCK = ("", "ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForNextSentencePrediction")
_LEFT_OUT = re.compile(r"pooler\.|mtp|(.*\.)?m?lm_head\.")  # mtp: multi-token prediction, a pretraining head
_TOWER = re.compile(r"(^|_)(vision|visual|image|video|audio|speech|multi_?modal|mm)(_|$)")
_WHOLE_TOWER = re.compile(r"^visual$|_(tower|model|encoder|projector)$")
_HEAD = re.compile(r"head|score|classif|reward|value")


def check_unloaded(model: PreTrainedModel, keys: Iterable[str], refuse_heads: bool) -> list[str]:
    """Takes the checkpoint's tensors that the model has no place for, and gives those that belong to its body."""
    prefix = f"{model.base_model_prefix}."
    children = {name for name, _ in model.base_model.named_children()}
    in_body = []
    outside = []
    for key in sorted(keys):
        part = _part(key, model)
        if _is_left_out(key, model):
            continue
        if part in children or (key.startswith(prefix) and not _HEAD.search(part)):
            in_body.append(key)
        else:
            outside.append(key)
    heads = _unknown_to_transformers(outside, model, _STOCK) if refuse_heads else []
    if heads:
        saved_as = ", ".join(model.config.architectures or ["the checkpoint"])
        remedy = "If it is one of those, config.json must name its class, and no modules.json ask for pooling. "
        raise _refusal(saved_as, {_part(key, model) for key in heads}, remedy)
    return in_body


def check_in_memory(source: PreTrainedModel, kept: PreTrainedModel, task: str) -> None:
    """`kept` is the copy that export will run: of the source or of its body. `task` is like ForTokenClassification."""
    keys = [key for key, _ in source.named_parameters() if not _is_left_out(key, source)]
    parts = {_part(key, source) for key in _unknown_to_transformers(keys, source, (task, *_STOCK))}
    dropped = {part for part in parts if not _reaches_the_output(part, kept, has_head=bool(task))}
    if dropped:
        raise _refusal(type(source).__name__, dropped)


def exported_parameters(model: PreTrainedModel) -> list[torch.nn.Parameter]:
    """Those that a bundle is sure to hold."""
    head = model.get_output_embeddings() if model.can_generate() else None
    of_head = {id(weight) for weight in head.parameters()} if head is not None else set()
    return [weight for key, weight in model.named_parameters() if id(weight) in of_head or not _is_left_out(key, model)]


def _part(key: str, model: PreTrainedModel) -> str:
    """The child of the model, or of its body, that holds the tensor."""
    return _inside(key, model).partition(".")[0]


def _inside(key: str, model: PreTrainedModel) -> str:
    return key.removeprefix(f"{model.base_model_prefix}.").removeprefix("model.")


def _is_left_out(key: str, model: PreTrainedModel) -> bool:
    part = _part(key, model)
    others = tuple(name.removesuffix("_config") for name in model.config.sub_configs if name != "text_config")
    # On a text encoder, a layer that is only named after a modality is a head that maps texts to it.
    may_be_a_tower = bool(others) or model.can_generate() or bool(_WHOLE_TOWER.search(part))
    is_tower = (may_be_a_tower and bool(_TOWER.search(part))) or part.startswith(others)
    return bool(_LEFT_OUT.match(_inside(key, model))) or (is_tower and not _HEAD.search(part))


def _unknown_to_transformers(keys: list[str], model: PreTrainedModel, tasks: tuple[str, ...]) -> list[str]:
    """The keys that are in neither the body nor the head of transformers' classes for these tasks."""
    for task in dict.fromkeys(tasks):
        if not keys:
            break
        stock = without_weights(getattr(transformers, f"AutoModel{task}"), model.config)
        if stock is None:
            continue
        body = {name for name, _ in stock.base_model.named_children()}
        # By module, since old checkpoints have other names for a norm's tensors.
        modules = {_module(key, stock) for key in stock.state_dict()}
        keys = [key for key in keys if _part(key, model) not in body and _module(key, model) not in modules]
    return keys


def _module(key: str, model: PreTrainedModel) -> str:
    return _inside(key, model).rsplit(".", 1)[0]


def _reaches_the_output(part: str, model: PreTrainedModel, has_head: bool) -> bool:
    """Whether NaN in its weights shows in what the bundle would give, as it does for an adapter or a scale."""
    poisoned = {
        key: torch.full_like(weight, torch.nan)
        for key, weight in model.named_parameters()
        if _part(key, model) == part and weight.is_floating_point()
    }
    if not poisoned:
        return False
    inputs = {"input_ids": torch.tensor([[3, 4]]), "return_dict": True}
    try:
        with torch.no_grad():
            result = torch.func.functional_call(model, poisoned, (), inputs, tie_weights=False)
        names = ("logits", "start_logits", "end_logits") if has_head else ("last_hidden_state",)
        return any(result[name].isnan().any() for name in names if name in result)
    except Exception:  # its own forward does not take or give what a bundle does
        return False


def _refusal(model: str, parts: set[str], remedy: str = "") -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{model} has a head that a bundle would not run: {', '.join(sorted(parts)[:6])}. A bundle runs one head that "
        f"generates, classifies texts or tokens, or finds spans. {remedy}"
        "To keep this head, use export_module. To leave it out, export the model without it, such as its base_model."
    )
