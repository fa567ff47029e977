"""From a hub id, a folder or a loaded model to a private torch model that export may configure."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from twostroke.bundle.manifest import DType, Head
from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.export.eager import sharing_copy
from twostroke.export.fairseq.folder import is_fairseq, read_model
from twostroke.progress import Progress

Source: TypeAlias = str | os.PathLike[str] | PreTrainedModel

_HEADS: dict[Head, str] = {
    "sequence": "ForSequenceClassification",
    "token": "ForTokenClassification",
    "span": "ForQuestionAnswering",
}
TORCH_DTYPES: dict[DType, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load_model(
    source: Source, dtype: DType, progress: Progress | None = None, headless: bool = False
) -> PreTrainedModel:
    """The model on the CPU, in evaluation mode, with transformers' plainest attention and experts.

    It keeps a head that generates, classifies or finds spans, unless `headless`. Any other head is left out.
    """
    model: PreTrainedModel
    if isinstance(source, str | os.PathLike) and is_fairseq(Path(location(source))):
        source = read_model(Path(location(source)))
    if isinstance(source, PreTrainedModel):
        _check_kind(source.config)
        kept = source if not headless and (source.can_generate() or head_of(type(source))) else source.base_model
        assert isinstance(kept, PreTrainedModel)
        model = sharing_copy(kept, None if source.dtype == TORCH_DTYPES[dtype] else TORCH_DTYPES[dtype])
    elif isinstance(source, str | os.PathLike):
        model = _read(location(source), TORCH_DTYPES[dtype], progress, headless)
    else:
        raise TwostrokeError(f"a model is a hub id, a folder or a transformers model, not a {type(source).__name__}.")
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.eval().requires_grad_(False)
    return model


def narrow_dtype(source: Source) -> DType:
    """fp16 is the more exact, but a model that was trained in bf16 may overflow it."""
    stored: object = getattr(source, "dtype", None)
    if isinstance(source, str | os.PathLike) and not is_fairseq(Path(location(source))):
        stored = _read_config(location(source)).dtype
    return "bf16" if stored == torch.bfloat16 else "fp16"


def location(source: str | os.PathLike[str]) -> str:
    """A folder that exists, or what can only be a hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        return str(path)
    if path.exists():
        raise TwostrokeError(f"{path} is a file. Give the folder that holds the weights and config.json.")
    if not isinstance(source, str) or source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise TwostrokeError(f"the folder {path} does not exist. Give a model's folder, or its hub id.")
    return source


def readable_tokens(model: PreTrainedModel) -> int:
    weight: Any = model.get_input_embeddings().weight
    return len(weight)


def head_of(kind: type) -> Head | None:
    return next((head for head, name in _HEADS.items() for base in kind.__mro__ if base.__name__.endswith(name)), None)


@contextmanager
def quiet() -> Iterator[None]:
    """Silences the libraries' advice to their own developers. Export checks what matters in it, and says so itself."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    bars_in_a_log = transformers.logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if bars_in_a_log:
        transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if bars_in_a_log:
            transformers.logging.enable_progress_bar()
        logging.disable(previous)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers passes on whatever its file readers raise
        if "trust_remote_code" in str(error):
            raise UnsupportedModelError(
                f"{name} needs code of its own, and twostroke runs none from a model."
            ) from None
        if "weights_only" in str(error):
            raise TwostrokeError(
                f"the weights file of {name} is damaged, or holds more than tensors. Save it as safetensors."
            ) from error
        raise TwostrokeError(f"cannot load {name}: {summary(error)}.") from error


def _read_config(name: str) -> PreTrainedConfig:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise TwostrokeError(f"{name} has no config.json. Give a folder that transformers' save_pretrained wrote.")
    with _reading(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config


def _auto_class(config: PreTrainedConfig, headless: bool) -> Any:
    saved_as = [getattr(transformers, name) for name in config.architectures or [] if hasattr(transformers, name)]
    if headless:
        return AutoModel
    if heads := [head for kind in saved_as if (head := head_of(kind))]:
        return getattr(transformers, f"AutoModel{_HEADS[heads[0]]}")
    if saved_as:
        return AutoModelForCausalLM if any(kind.can_generate() for kind in saved_as) else AutoModel
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return AutoModel if is_encoder else AutoModelForCausalLM


def _read(name: str, dtype: torch.dtype, progress: Progress | None, headless: bool) -> PreTrainedModel:
    _check_kind(config := _read_config(name))
    auto = _auto_class(config, headless)
    with _reading(name):
        loaded: Any = auto.from_pretrained(
            name,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    model, report = loaded
    # Without a head, nothing reads the pooler.
    missing = {key for key in report["missing_keys"] if auto is not AutoModel or not key.startswith("pooler")}
    if absent := sorted({*missing, *(key for key, *_ in report["mismatched_keys"])}):
        raise UnsupportedModelError(
            f"the checkpoint lacks {len(absent)} of the model's tensors, or has them in another shape than config.json "
            f"gives: {', '.join(absent[:4])}{', ...' * (len(absent) > 4)}. They would be random. Save the model again."
        )
    # Other heads' tensors are left out on purpose.
    own = tuple(
        f"{prefix}{child}."
        for child, _ in model.base_model.named_children()
        for prefix in ("", f"{model.base_model_prefix}.")
    )
    unused = sorted(key for key in report["unexpected_keys"] if auto is not AutoModel or key.startswith(own))
    if progress and unused:
        progress.warn(f"config.json has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]}")
    assert isinstance(model, PreTrainedModel)
    return model


def _check_kind(config: PreTrainedConfig) -> None:
    if config.is_encoder_decoder:
        raise UnsupportedModelError(f"{config.model_type} is an encoder-decoder model, which is not supported.")
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError("the checkpoint is quantized. Export the unquantized one that it was made from.")
