"""From a hub id, a folder or a loaded model to a private torch model that export may configure."""

import inspect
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
from twostroke.exporter.eager import sharing_copy
from twostroke.exporter.fairseq.folder import is_fairseq, read_model
from twostroke.exporter.heads import check_in_memory, check_unloaded
from twostroke.exporter.sentence_files import SentenceFiles, UnreachableFilesError, read_sentence_files, saved_kind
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

    It keeps a head that generates, classifies or finds spans, unless `headless`. A pretraining head is left out,
    and any other is refused.
    """
    model: PreTrainedModel
    if isinstance(source, str | os.PathLike) and is_fairseq(Path(location(source))):
        source = read_model(Path(location(source)))
    if isinstance(source, PreTrainedModel):
        _check_kind(source.config, type(source))
        kept = source if not headless and (source.can_generate() or head_of(type(source))) else source.base_model
        assert isinstance(kept, PreTrainedModel)
        model = sharing_copy(kept, None if source.dtype == TORCH_DTYPES[dtype] else TORCH_DTYPES[dtype])
        if not headless or source.base_model is source:
            check_in_memory(source, model.eval(), _task(type(source)))
    elif isinstance(source, str | os.PathLike):
        model = _read(location(source), TORCH_DTYPES[dtype], progress, headless)
    else:
        raise TwostrokeError(f"a model is a hub id, a folder or a transformers model, not a {type(source).__name__}.")
    try:
        readable_tokens(model)
    except (NotImplementedError, AttributeError):  # it has no token embedding, as with speech synthesis
        raise _not_for_text(type(model).__name__) from None
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.eval().requires_grad_(False)
    return model


def narrow_dtype(source: Source) -> DType:
    """fp16 is the more exact, but a model that was trained in bf16 may overflow it."""
    stored: object = getattr(source, "dtype", None)
    if isinstance(source, str | os.PathLike) and not is_fairseq(Path(location(source))):
        stored = _read_config(location(source), sentence_files_of(source).subfolder).dtype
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


def source_name(source: Source) -> str:
    """The folder or hub id that holds the model's files, or "" for a model in memory that has none."""
    if not isinstance(source, PreTrainedModel):
        return location(source) if isinstance(source, str | os.PathLike) else ""
    name = source.name_or_path or ""
    vanished = name.startswith(("/", ".")) and not Path(name).exists()
    return "" if vanished else name


def sentence_files_of(source: Source) -> SentenceFiles:
    """A model in memory takes its source's settings only if it is still the kind of model that they were saved for."""
    name = source_name(source)
    if not name:
        return SentenceFiles()
    if not isinstance(source, PreTrainedModel):
        return read_sentence_files(name)
    head = head_of(type(source))
    if source.can_generate() or head in ("token", "span"):
        return SentenceFiles()
    is_body = source.base_model is source
    try:
        kind = saved_kind(name)
    except UnreachableFilesError:
        if is_body:
            raise
        return SentenceFiles(unknown_because=f"export could not reach {name} for its sentence-transformers settings")
    if (kind == "CrossEncoder" and head) or (kind != "CrossEncoder" and is_body):
        return read_sentence_files(name)
    if kind and not head:
        return SentenceFiles(unknown_because=f"it is not the {kind} that was saved as {name}")
    return SentenceFiles()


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


def _read_config(name: str, subfolder: str) -> PreTrainedConfig:
    folder = Path(name, subfolder)
    if Path(name).is_dir() and not (folder / "config.json").is_file():
        raise TwostrokeError(f"{folder} has no config.json. Give a folder that transformers' save_pretrained wrote.")
    with _reading(name):
        saved, _ = PreTrainedConfig.get_config_dict(name, subfolder=subfolder)
    if "pretrained_cfg" in saved:  # timm's format, whose config does not load without timm
        raise _not_for_text(name)
    with _reading(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, subfolder=subfolder, trust_remote_code=False)
    return config


def _saved_classes(config: PreTrainedConfig) -> list[Any]:
    return [getattr(transformers, name) for name in config.architectures or [] if hasattr(transformers, name)]


def _task(kind: type[PreTrainedModel]) -> str:
    """How the name of transformers' auto class for the head that we run ends."""
    if head := head_of(kind):
        return _HEADS[head]
    return "ForCausalLM" if kind.can_generate() else ""


def _auto_class(config: PreTrainedConfig, headless: bool) -> Any:
    saved_as = _saved_classes(config)
    if headless:
        return AutoModel
    if heads := [head for kind in saved_as if (head := head_of(kind))]:
        return getattr(transformers, f"AutoModel{_HEADS[heads[0]]}")
    if saved_as:
        return AutoModelForCausalLM if any(kind.can_generate() for kind in saved_as) else AutoModel
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return AutoModel if is_encoder else AutoModelForCausalLM


def _read(name: str, dtype: torch.dtype, progress: Progress | None, headless: bool) -> PreTrainedModel:
    files = read_sentence_files(name)
    config = _read_config(name, files.subfolder)
    classes = _saved_classes(config) or [transformers.MODEL_MAPPING.get(type(config), None)]
    _check_kind(config, classes[0])
    auto = _auto_class(config, headless)
    with _reading(name):
        loaded: Any = auto.from_pretrained(
            name,
            subfolder=files.subfolder,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    model, report = loaded
    leaves_any_head_out = headless and files.pooling is None  # parity does, for a bundle of a model's body
    unused = check_unloaded(model, report["unexpected_keys"], refuse_heads=not leaves_any_head_out)
    # Without a head, nothing reads the pooler.
    missing = {key for key in report["missing_keys"] if auto is not AutoModel or not key.startswith("pooler")}
    if absent := sorted({*missing, *(key for key, *_ in report["mismatched_keys"])}):
        raise UnsupportedModelError(
            f"the checkpoint lacks {len(absent)} of the model's tensors, or has them in another shape than config.json "
            f"gives: {', '.join(absent[:4])}{', ...' * (len(absent) > 4)}. They would be random. Save the model again."
        )
    if progress and unused:
        progress.warn(f"config.json has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]}")
    assert isinstance(model, PreTrainedModel)
    return model


def _reads_token_ids(kind: type[PreTrainedModel]) -> bool:
    """Whether they are all that it needs. A model like CLIP has a text side, but its forward needs the other too."""
    parameters = inspect.signature(kind.forward).parameters
    is_stock = kind.forward.__module__.startswith("transformers.")
    if is_stock and "input_ids" not in parameters:
        return False
    return kind.main_input_name == "input_ids" and not hasattr(kind, "get_text_features")


def _not_for_text(model: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{model} works on images, audio or other tensors, and `twostroke export` is for language models. "
        "Export it from Python, with twostroke.export.export_module(model, example_inputs, out)."
    )


def _check_kind(config: PreTrainedConfig, kind: object) -> None:
    if isinstance(kind, type) and issubclass(kind, PreTrainedModel) and not _reads_token_ids(kind):
        raise _not_for_text(kind.__name__)
    if config.is_encoder_decoder:
        raise UnsupportedModelError(f"{config.model_type} is an encoder-decoder model, which is not supported.")
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError("the checkpoint is quantized. Export the unquantized one that it was made from.")
