"""What a transformers class is for, and which class a checkpoint is loaded as."""

import inspect
from typing import Any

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
    return next((head for head, name in _HEADS.items() for base in kind.__mro__ if base.__name__.endswith(name)), None)


def saved_classes(config: PreTrainedConfig) -> list[Any]:
    return [getattr(transformers, name) for name in config.architectures or [] if hasattr(transformers, name)]


def task_of(kind: type[PreTrainedModel]) -> str:
    """How the name of transformers' auto class for the head that we run ends."""
    if head := head_of(kind):
        return _HEADS[head]
    return "ForCausalLM" if kind.can_generate() else ""


def auto_class(config: PreTrainedConfig, headless: bool) -> Any:
    saved_as = saved_classes(config)
    if headless:
        return AutoModel
    if heads := [head for kind in saved_as if (head := head_of(kind))]:
        return getattr(transformers, f"AutoModel{_HEADS[heads[0]]}")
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
    parameters = inspect.signature(kind.forward).parameters
    is_stock = kind.forward.__module__.startswith("transformers.")
    if is_stock and "input_ids" not in parameters:
        return False
    return kind.main_input_name == "input_ids" and not hasattr(kind, "get_text_features")
