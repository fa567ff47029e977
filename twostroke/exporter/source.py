"""From a hub id, a folder or a loaded model to a private torch model that export may configure."""

import os
from pathlib import Path
from typing import TypeAlias

import torch
from transformers import PreTrainedModel

from twostroke.bundle.manifest import DType
from twostroke.errors import TwostrokeError
from twostroke.exporter.eager import fp32_copy, sharing_copy
from twostroke.exporter.fairseq import folder as fairseq
from twostroke.exporter.heads import check_in_memory
from twostroke.exporter.loading.adapter import read_adapted, trained_model
from twostroke.exporter.loading.adapter_files import SavedAdapter, find_adapter
from twostroke.exporter.loading.checkpoint import read_config, read_model
from twostroke.exporter.loading.compiled import has_compiled_parts, uncompile_parts, uncompiled
from twostroke.exporter.loading.files import UnreachableFilesError, folder_or_hub_id
from twostroke.exporter.loading.kinds import check_kind, head_of, not_for_text, readable_tokens, task_of
from twostroke.exporter.loading.merge import has_adapters, merge_adapters, settle_adapters, without_peft_wrapper
from twostroke.exporter.loading.quantized import check_is_dequantized
from twostroke.exporter.loading.sentence_objects import SentenceObject, is_sentence_object, read_sentence_object
from twostroke.exporter.logit_score import LogitScoreForSequenceClassification
from twostroke.exporter.sentence_files import SentenceFiles, classifier_files, read_sentence_files, saved_kind
from twostroke.progress import Progress

Source: TypeAlias = str | os.PathLike[str] | PreTrainedModel | SavedAdapter | SentenceObject

TORCH_DTYPES: dict[DType, torch.dtype] = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def recognise(given: object, base: str | os.PathLike[str] | None = None) -> Source:
    """What a caller gave, in the form that the other functions here take. `base` is for a saved adapter."""
    source = uncompiled(without_peft_wrapper(uncompiled(given)))
    if isinstance(source, str | os.PathLike) and not is_fairseq(source):
        source = find_adapter(location(source), base) or source
    elif is_sentence_object(source):
        source = read_sentence_object(source)
    if not isinstance(source, str | os.PathLike | PreTrainedModel | SavedAdapter | SentenceObject):
        raise TwostrokeError(
            "a model is a hub id, a folder, a transformers model, a PeftModel, a SentenceTransformer or a "
            f"CrossEncoder, not a {type(source).__name__}."
        )
    if base is not None and not isinstance(source, SavedAdapter):
        raise TwostrokeError("--base (base=) is for a saved PEFT adapter, and the model is not one. Leave it out.")
    return source


def load_model(
    source: Source, dtype: DType, progress: Progress | None = None, headless: bool = False, merged: bool = True
) -> PreTrainedModel:
    """The model on the CPU, in evaluation mode, with transformers' plainest attention and experts.

    It keeps a head that generates, classifies or finds spans, unless `headless`. A pretraining head is left out,
    and any other is refused. Its adapters are in its weights, or beside them unless `merged`.
    """
    source = recognise(source)
    wanted = TORCH_DTYPES[dtype]
    logit_score = None if headless else sentence_files_of(source).logit_score
    if isinstance(source, SentenceObject):
        source = source.model
    if isinstance(source, str | os.PathLike) and is_fairseq(source):
        source = fairseq.read_model(Path(location(source)))
    if isinstance(source, SavedAdapter):
        adapted = read_adapted(source, wanted, progress, may_generate=not headless and not logit_score)
        model = _private(adapted, wanted, headless, merged, is_callers=False)
    elif isinstance(source, PreTrainedModel):
        model = _private(source, wanted, headless, merged, is_callers=True)
    else:
        model = read_model(location(source), wanted, progress, headless)
    try:
        readable_tokens(model)
    except (NotImplementedError, AttributeError):  # it has no token embedding, as with speech synthesis
        raise not_for_text(type(model).__name__) from None
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.eval().requires_grad_(False)
    if logit_score:
        model = LogitScoreForSequenceClassification(model, logit_score)
        model.train(False)
    return model


def _private(
    source: PreTrainedModel, dtype: torch.dtype, headless: bool, merged: bool, is_callers: bool
) -> PreTrainedModel:
    """A model that is not the caller's is merged in place, so that each old weight is freed as it is replaced."""
    check_kind(source.config, type(source))
    check_is_dequantized(source.config)
    conversion = None if source.dtype == dtype else dtype
    if is_callers and (has_compiled_parts(source) or has_adapters(source)):
        source = sharing_copy(source)
        uncompile_parts(source)
    if has_adapters(source):
        settle_adapters(source, conversion)
        if merged:
            merge_adapters(source, conversion)
    kept = source if not headless and (source.can_generate() or head_of(type(source))) else source.base_model
    assert isinstance(kept, PreTrainedModel)
    model = fp32_copy(kept) if conversion == torch.float32 else sharing_copy(kept, conversion)
    if not has_adapters(source) and (not headless or source.base_model is source):
        check_in_memory(source, model.eval(), task_of(type(source)))
    return model


def in_memory(source: Source) -> PreTrainedModel | None:
    """The caller's own model, if the source is one or holds one."""
    model = source.model if isinstance(source, SentenceObject) else source
    return model if isinstance(model, PreTrainedModel) else None


def is_fairseq(source: str | os.PathLike[str] | SavedAdapter) -> bool:
    return fairseq.holds_a_checkpoint(Path(location(source)))


def is_adapted(source: Source) -> bool:
    model = in_memory(source)
    return isinstance(source, SavedAdapter) or (model is not None and has_adapters(model))


def narrow_dtype(source: Source) -> DType:
    """fp16 is the more exact, but a model that was trained in bf16 may overflow it."""
    stored: object = getattr(in_memory(source), "dtype", None)
    if isinstance(source, SavedAdapter):
        stored = read_config(source.base, source.base_subfolder).dtype
    elif isinstance(source, str | os.PathLike) and not is_fairseq(source):
        stored = read_config(location(source), sentence_files_of(source).subfolder).dtype
    return "bf16" if stored == torch.bfloat16 else "fp16"


def location(source: str | os.PathLike[str] | SavedAdapter | SentenceObject) -> str:
    """A folder that exists, or what can only be a hub id."""
    return source.name if isinstance(source, SavedAdapter | SentenceObject) else folder_or_hub_id(source)


def source_name(source: Source) -> str:
    """The folder or hub id that holds the model's files, or "" for a model in memory that has none."""
    if not isinstance(source, PreTrainedModel):
        return location(source)
    name = source.name_or_path or ""
    vanished = name.startswith(("/", ".")) and not Path(name).exists()
    return "" if vanished else name


def sentence_files_of(source: Source) -> SentenceFiles:
    if isinstance(source, SentenceObject):
        return source.files
    name = source_name(source)
    if not name:
        return SentenceFiles()
    if isinstance(source, PreTrainedModel):
        return _inherited_files(name, source)
    if isinstance(source, SavedAdapter) and saved_kind(name) is None and saved_kind(source.base):
        return _inherited_files(source.base, trained_model(source))
    return read_sentence_files(name)


def _inherited_files(name: str, source: PreTrainedModel) -> SentenceFiles:
    """A model takes its source's settings only if it is still the kind of model that they were saved for."""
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
    if kind == "CrossEncoder" and head:
        return classifier_files(name)
    if kind != "CrossEncoder" and is_body:
        return read_sentence_files(name)
    if kind and not head:
        return SentenceFiles(unknown_because=f"it is not the {kind} that was saved as {name}")
    return SentenceFiles()
