"""What a transformers class is for, and which class a checkpoint is loaded as."""

import copy
import inspect
from typing import Any

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from twostroke.bundle.manifest import Head
from twostroke.errors import UnsupportedModelError

_HEADS: dict[Head, str] = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}


def readable_tokens(model: PreTrainedModel) -> int:
    weight: Any = model.get_input_embeddings().weight
    return len(weight)


def head_of(kind: type) -> Head | None:
    for head, ending in _HEADS.items():
        if any(base.__name__.endswith(ending) for base in kind.__mro__):
            return head
    return None


def saved_classes(config: PreTrainedConfig) -> list[Any]:
    return [getattr(transformers, name) for name in config.architectures or [] if hasattr(transformers, name)]


def task_of(kind: type[PreTrainedModel]) -> str:
    """How the name of transformers' auto class for the head that we run ends."""
    head = head_of(kind)
    if head:
        return _HEADS[head]
    return "ForCausalLM" if kind.can_generate() else ""


def auto_class(config: PreTrainedConfig, headless: bool) -> Any:
    saved_as = saved_classes(config)
    if headless:
        return AutoModel
    for kind in saved_as:
        if head_of(kind):
            return getattr(transformers, f"AutoModel{task_of(kind)}")
    if saved_as:
        return _generating_class(config) if any(kind.can_generate() for kind in saved_as) else AutoModel
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return AutoModel if is_encoder else _generating_class(config)


def _generating_class(config: PreTrainedConfig) -> Any:
    """A multimodal type with no class for text alone is loaded whole. Its towers never run, and are not exported."""
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_multimodal and not has_text_class else AutoModelForCausalLM


def check_saved_kind(config: PreTrainedConfig) -> None:
    classes = saved_classes(config) or [transformers.MODEL_MAPPING.get(type(config), None)]
    check_kind(config, classes[0])


def check_kind(config: PreTrainedConfig, kind: object) -> None:
    if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and not _reads_token_ids(kind):
        raise not_for_text(kind.__name__)
    if config.is_encoder_decoder:
        raise UnsupportedModelError(
            f"{config.model_type} is an encoder-decoder model, which is not supported. Generate with transformers or "
            "CTranslate2. Its encoder alone exports from Python, with twostroke.export.export_module."
        )


def not_for_text(model: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{model} works on images, audio or other tensors, and `twostroke export` is for language models. "
        "Export it from Python, with twostroke.export.export_module(model, example_inputs, out)."
    )


def _reads_token_ids(kind: type[PreTrainedModel]) -> bool:
    """Whether they are all that it needs. A model like CLIP has a text side, but its forward needs the other too."""
    is_stock = kind.forward.__module__.startswith("transformers.")
    if is_stock and not takes(kind, "input_ids"):
        return False
    return kind.main_input_name == "input_ids" and not hasattr(kind, "get_text_features")


def without_weights(kind: Any, config: PreTrainedConfig) -> PreTrainedModel | None:
    """`kind` is a model's class or an auto class. None if it cannot be built from this config."""
    is_model = isinstance(kind, type) and issubclass(kind, PreTrainedModel)
    if is_model and kind.config_class is not type(config):
        return None
    try:
        build = kind._from_config if is_model else kind.from_config
        options = {} if is_model else {"trust_remote_code": False}
        with torch.device("meta"):
            model = build(copy.deepcopy(config), attn_implementation="eager", experts_implementation="eager", **options)
    except Exception:  # there is no such class, or it does not take this config
        return None
    return model if isinstance(model, PreTrainedModel) else None


def takes(model: torch.nn.Module | type[torch.nn.Module], argument: str) -> bool:
    """Whether its `forward` names that argument."""
    return argument in inspect.signature(model.forward).parameters
