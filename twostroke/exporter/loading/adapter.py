"""Loads a saved PEFT adapter onto its base model, unmerged.

Every tensor that is still to be filled is first set to NaN, so that one which neither file holds is found afterwards.
"""

import copy
import dataclasses
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from twostroke.errors import TwostrokeError, UnsupportedModelError, require_package, some_of, summary
from twostroke.exporter.loading.adapter_files import WRONG_BASE, SavedAdapter
from twostroke.exporter.loading.adapter_settings import (
    added_rows,
    loading_config,
    part_for,
    set_generation_config,
    set_padding_token,
)
from twostroke.exporter.loading.checkpoint import read_weights
from twostroke.exporter.loading.compiled import plain_name
from twostroke.exporter.loading.files import read_tensors, reading
from twostroke.exporter.loading.kinds import (
    auto_class,
    check_saved_kind,
    head_of,
    readable_tokens,
    saved_classes,
    task_of,
    without_weights,
)
from twostroke.exporter.loading.own_code import check_model_class
from twostroke.progress import Progress

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_PREFIX = "base_model.model."  # of the names in an adapter's file

Weights = dict[str, torch.Tensor]


def read_adapted(
    adapter: SavedAdapter, dtype: torch.dtype, progress: Progress | None, may_generate: bool
) -> PreTrainedModel:
    """It is in `dtype` only if that rounds none of the base's weights, and otherwise in fp32.

    An embedder or a reranker may have a language model's class, and then `may_generate` is false.
    """
    require_package("peft", f"{adapter.name} is a PEFT adapter")
    peft_config = _peft_config(adapter)
    weights = _read_weights(adapter)
    config = loading_config(adapter)
    kind = type(_trained_model(adapter, config, weights))
    check_model_class(adapter.base, config, f"AutoModel{task_of(kind)}", may_generate and kind.can_generate(), progress)
    exact = dtype if config.dtype == dtype else torch.float32
    config = part_for(kind, config)
    if head_of(kind) in ("sequence", "token"):
        _count_labels(config, kind, weights)
    model, absent = read_weights(
        adapter.base, adapter.base_subfolder, config, kind, exact, progress, refuse_heads=False
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_read = model.base_model is not model or not name.startswith("pooler")
            if name in absent and is_read:
                parameter.fill_(torch.nan)
        _resize_embeddings(model, adapter, weights)
    _apply(model, peft_config, adapter, weights)
    _check_is_filled(model, adapter)
    set_padding_token(model, adapter)
    set_generation_config(model, adapter)
    return model


def trained_model(adapter: SavedAdapter) -> PreTrainedModel:
    """A model of the class that the adapter was trained on, without weights."""
    return _trained_model(adapter, loading_config(adapter), _read_weights(adapter))


def adapted_weights(adapter: SavedAdapter, model: PreTrainedModel) -> list[torch.nn.Parameter]:
    """Those of the trained model's layers that the adapter has tensors for."""
    paths = {name.removeprefix(_PREFIX).rsplit(".", 2)[0] for name in _read_weights(adapter)}
    return [weight for name, weight in model.named_parameters() if name.removesuffix(".weight") in paths]


def _peft_config(adapter: SavedAdapter) -> Any:
    import peft

    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[adapter.settings["peft_type"]]
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    saved = {name: value for name, value in adapter.settings.items() if name != "runtime_config"}
    unknown = [name for name, value in saved.items() if value and name not in defaults]
    if unknown:
        raise UnsupportedModelError(
            f"the adapter {adapter.name} sets {some_of(unknown)}, which peft {peft.__version__} would ignore. "
            "Upgrade peft. If the adapter can do without it, remove it from adapter_config.json."
        )
    settings = {name: _typed_like(defaults[name], name, adapter) for name in saved if name in defaults}
    with reading(f"adapter_config.json of {adapter.name}"):
        config: Any = kind(**kind.check_kwargs(**settings))
    config._peft_version_missing = "peft_version" not in settings
    config.inference_mode = False  # so that requires_grad marks what was trained
    return config


def _typed_like(default: object, name: str, adapter: SavedAdapter) -> object:
    """That setting. peft checks no types, and would fail on a wrong one much later, with no name."""
    value = adapter.settings[name]
    if type(default) in (int, float) and isinstance(value, str):
        raise TwostrokeError(
            f"adapter_config.json of {adapter.name} sets {name} to the text {value!r}. Write a number, with no quotes."
        )
    is_whole_number = isinstance(value, float) and value.is_integer()
    return int(value) if type(default) is int and is_whole_number else value


def _read_weights(adapter: SavedAdapter) -> Weights:
    with reading(adapter.name):
        file = adapter.file("adapter_model.safetensors") or adapter.file("adapter_model.bin")
        if file is None:
            raise TwostrokeError(f"the adapter {adapter.name} has no adapter_model.safetensors. Save it again.")
        return {plain_name(name): tensor for name, tensor in read_tensors(file).items()}


def _trained_model(adapter: SavedAdapter, config: PreTrainedConfig, weights: Weights) -> PreTrainedModel:
    """Of the classes that the files hint at, the first that has a place for the most of the adapter's tensors."""
    check_saved_kind(config)
    with reading(f"adapter_config.json of {adapter.name}"):
        by_task = _AUTO_CLASSES.get(adapter.settings.get("task_type") or "", "")
        by_name = (adapter.settings.get("auto_mapping") or {}).get("base_model_class", "")
        hints = [getattr(transformers, name, None) for name in (by_task, by_name)]
    hints += [auto_class(config, headless=False), *saved_classes(config)]
    hints += [transformers.AutoModel, transformers.AutoModelForSequenceClassification]
    built = [without_weights(hint, config) for hint in dict.fromkeys(hints)]
    models = [model for model in built if model is not None]
    if not models:
        raise TwostrokeError(f"transformers cannot build the model that config.json of {adapter.base} describes.")

    def placed(model: PreTrainedModel) -> int:
        # Only the outermost names tell the classes apart. peft renames some inner ones.
        paths = {name for name, _ in model.named_modules() if name.count(".") < 2}
        parts = [key.removeprefix(_PREFIX).split(".") for key in weights]
        return sum((each[0] in paths) + (".".join(each[:2]) in paths) for each in parts)

    return max(models, key=placed)


def _count_labels(config: PreTrainedConfig, kind: type[PreTrainedModel], weights: Weights) -> None:
    """peft does not save their number, which the head's shape gives. The config's names stay if there are as many."""
    marked = copy.deepcopy(config)
    marked.num_labels = 7919  # a prime, which no other size of a model is
    model = without_weights(kind, marked)
    for name, parameter in model.named_parameters() if model else ():
        saved = weights.get(_PREFIX + name)
        if saved is not None and parameter.shape[:1] == (marked.num_labels,):
            config.num_labels = len(saved)


def _resize_embeddings(model: PreTrainedModel, adapter: SavedAdapter, weights: Weights) -> None:
    """To the size that they had in training, which the adapter's tensors or its config show."""
    rows = readable_tokens(model)
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    paths = [f"{_PREFIX}{name}." for name, module in model.named_modules() if module in layers]
    inner = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    saved = [len(weights[path + name]) for path in paths for name in inner if path + name in weights]
    indices = adapter.settings.get("trainable_token_indices") or adapter.settings.get("token_indices") or []
    if isinstance(indices, dict):
        indices = [index for each in indices.values() for index in each]
    trained_rows = saved[0] if saved else max(rows + added_rows(adapter, model.config), max(indices, default=0) + 1)
    if trained_rows == rows:
        return
    model.resize_token_embeddings(trained_rows, mean_resizing=False)
    layer: Any
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        if layer is not None:
            layer.weight[rows:] = torch.nan


def _apply(model: PreTrainedModel, peft_config: Any, adapter: SavedAdapter, weights: Weights) -> None:
    """peft puts its layers into the model itself."""
    import peft
    from peft.utils.other import AuxiliaryTrainingWrapper

    try:
        wrapper = peft.get_peft_model(model, peft_config)
        with torch.no_grad():
            for parameter in wrapper.parameters():
                if parameter.requires_grad:
                    parameter.fill_(torch.nan)
        outcome: Any = peft.set_peft_model_state_dict(wrapper, weights)
    except KeyError as error:
        raise UnsupportedModelError(f"the adapter {adapter.name} lacks the tensor {error}. Save it again.") from error
    except Exception as error:  # peft passes on whatever torch raises
        if isinstance(error, TypeError):
            _check_no_number_is_null(peft_config, adapter)
        shapes = [line.strip() for line in str(error).splitlines() if "size mismatch" in line]
        cause = shapes[0].rstrip(".") if shapes else summary(error)
        raise UnsupportedModelError(
            f"peft cannot apply the adapter {adapter.name} to {adapter.base}: {cause}. {WRONG_BASE}"
        ) from error
    # After a resize, peft saves these layers' tensors a second time, under names that it does not load.
    twice = tuple(f"{name}." for name, each in wrapper.named_modules() if isinstance(each, AuxiliaryTrainingWrapper))
    unplaced = sorted(key for key in outcome.unexpected_keys if not key.startswith(twice))
    if unplaced:
        raise UnsupportedModelError(
            f"{adapter.base} has no place for {len(unplaced)} of the adapter's tensors: {some_of(unplaced)}. "
            f"{WRONG_BASE}"
        )


def _check_no_number_is_null(peft_config: Any, adapter: SavedAdapter) -> None:
    """Only for when peft has failed, since it takes a null for some numbers."""
    numbers = [field.name for field in dataclasses.fields(peft_config) if type(field.default) in (int, float)]
    nulls = [name for name in numbers if getattr(peft_config, name) is None]
    if nulls:
        raise TwostrokeError(f"adapter_config.json of {adapter.name} sets {some_of(nulls)} to null. Write a number.")


@torch.no_grad()
def _check_is_filled(model: PreTrainedModel, adapter: SavedAdapter) -> None:
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for module in model.modules():
        if isinstance(module, TrainableTokensLayer):  # these rows are replaced, so the base need not have them
            for indices in module.token_indices.values():
                module.weight[indices] = module.weight[indices].nan_to_num()
    in_use = {name: tensor for name, tensor in model.named_parameters(remove_duplicate=False) if _is_used(name)}
    absent = [name for name, tensor in in_use.items() if tensor.isnan().any()]
    if absent:
        raise UnsupportedModelError(
            f"{len(absent)} of the model's tensors are NaN, or are whole in neither the adapter {adapter.name} nor its "
            f"base: {some_of(absent)}. Save the adapter again, with each layer that was added or resized in "
            "modules_to_save."
        )


def _is_used(name: str) -> bool:
    return ".original_module." not in name and ".trainable_tokens_original." not in name
