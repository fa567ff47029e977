"""From a hub id, a folder or a loaded model to a private torch model that export may configure."""

import copy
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
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from twostroke.bundle.manifest import DType
from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.export.fairseq.folder import is_fairseq, read_model
from twostroke.progress import Progress

Source: TypeAlias = str | os.PathLike[str] | PreTrainedModel

TORCH_DTYPES: dict[DType, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def load_model(source: Source, dtype: DType, progress: Progress | None = None) -> PreTrainedModel:
    """The model on the CPU, in evaluation mode, with transformers' plainest attention and experts."""
    if isinstance(source, PreTrainedModel):
        _check_kind(source.config, [type(source)])
        model = _converted(source, TORCH_DTYPES[dtype])
    elif isinstance(source, str | os.PathLike) and is_fairseq(Path(location(source))):
        model = _converted(read_model(Path(location(source))), TORCH_DTYPES[dtype])
    elif isinstance(source, str | os.PathLike):
        model = _read(location(source), TORCH_DTYPES[dtype], progress)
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
    return len(model.get_input_embeddings().get_parameter("weight"))


def sharing_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A model with modules and a config of its own, over the same weights."""
    return _converted(model, model.dtype)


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


def _read(name: str, dtype: torch.dtype, progress: Progress | None) -> PreTrainedModel:
    config = _read_config(name)
    _check_kind(
        config, [getattr(transformers, each) for each in config.architectures or [] if hasattr(transformers, each)]
    )
    with _reading(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    model, report = loaded
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UnsupportedModelError(
            f"the checkpoint lacks {len(absent)} of the model's tensors, or has them in another shape than config.json "
            f"gives: {', '.join(absent[:4])}{', ...' * (len(absent) > 4)}. They would be random. Save the model again."
        )
    if progress and (unused := sorted(report["unexpected_keys"])):
        progress(
            f"warning: config.json has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]}"
        )
    assert isinstance(model, PreTrainedModel)
    return model


def _check_kind(config: PreTrainedConfig, classes: list[type[PreTrainedModel]]) -> None:
    if config.is_encoder_decoder:
        raise UnsupportedModelError(f"{config.model_type} is an encoder-decoder model. Only decoders can be exported.")
    if classes and not any(each.can_generate() for each in classes):
        raise UnsupportedModelError(f"{classes[0].__name__} has no head that generates text. Export a causal LM.")
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError("the checkpoint is quantized. Export the unquantized one that it was made from.")


def _converted(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    replacements: dict[int, object] = {}
    convert = model.dtype != dtype
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_meta:
            raise TwostrokeError(f"the model's {name} holds no data: it is offloaded. Export from the model's folder.")
        data = tensor.detach().to("cpu", dtype if convert and tensor.is_floating_point() else tensor.dtype)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        replacements[id(tensor)] = torch.nn.Parameter(data, requires_grad=False) if is_parameter else data
    return copy.deepcopy(model, replacements).cpu()
