"""Says at the start if an export lacks the memory or the disk for its weights.

It refuses only by what the export cannot do without, by the memory that the system reports.
"""

import math
import os
import shutil
from contextlib import suppress

import torch
from transformers import PreTrainedModel

from twostroke.bundle.manifest import Scheme
from twostroke.cpu_kernels.library import has_kernels
from twostroke.errors import TwostrokeError
from twostroke.exporter.graphs import Job
from twostroke.exporter.heads import exported_parameters
from twostroke.exporter.loading.adapter import adapted_weights, trained_model
from twostroke.exporter.loading.adapter_files import SavedAdapter
from twostroke.exporter.loading.checkpoint import read_config
from twostroke.exporter.loading.kinds import auto_class, check_saved_kind, without_weights
from twostroke.exporter.loading.quantized import stored_tensors
from twostroke.exporter.loading.sentence_objects import SentenceObject
from twostroke.exporter.narrow import NARROW, held
from twostroke.exporter.quantize.recorder import least_bytes_per_token
from twostroke.exporter.quantize.samples import ENOUGH_SEEN
from twostroke.exporter.sentence_files import SentenceFiles
from twostroke.exporter.source import Source, in_memory, is_fairseq, location
from twostroke.host_memory import available_memory

SWITCH = "TWOSTROKE_CHECK_MEMORY"
# Beside a large model's weights: the tracer's graphs, activations, logits, and one matrix that is being rearranged.
_LEAST_EXTRA = 0.3e9
_LIKELY_EXTRA = 1e9
_LIKELY_SHARE = 0.08
_ROUNDED_BYTES = {"int8": 1, "int4": 0.5}
_SAMPLE = 1024  # of a matrix's numbers, which tell whether it fits in 16 bits


def check_before_loading(source: Source, files: SentenceFiles, job: Job, scheme: Scheme | None) -> None:
    """By the config, so that not even the download starts in vain, and then by the headers of the files."""
    if isinstance(source, PreTrainedModel | SentenceObject) or is_fairseq(source):
        return
    model: PreTrainedModel | None
    if isinstance(source, SavedAdapter):
        name = source.base
        subfolder = source.base_subfolder
        model = trained_model(source)
    else:
        name = location(source)
        subfolder = files.subfolder
        config = read_config(name, subfolder)
        check_saved_kind(config)
        model = without_weights(auto_class(config, headless=files.pooling is not None), config)
    if model is None:  # loading it will say why
        return
    exported = sum(weight.numel() for weight in exported_parameters(model))
    loaded = model.num_parameters()
    _check_disk(model, exported * (4 if _is_always_wide(job) else 2), job, scheme)
    _check_memory(2 * loaded, available_memory())

    stored_share = _share_in_fp32(name, subfolder)
    size = 2 * (loaded + _count_held_in_fp32(source, model, job, stored_share))
    has_fp32_base = isinstance(source, SavedAdapter) and bool(stored_share)
    can_be_rounded = job.dtype == "fp32" and not has_fp32_base
    free = available_memory()
    way_out = f" With --dtype bf16, which rounds them, the weights take {_size(2 * loaded)}."
    _check_memory(size, free, way_out if can_be_rounded else "")

    if stored_share is None and job.dtype == "fp32" and model.config.dtype not in NARROW:
        size = 4 * loaded  # only the config says so, which is not enough to refuse by
    likely = size + min(_LIKELY_EXTRA, size) + _LIKELY_SHARE * size
    if free < likely:
        job.progress.warn(f"this export may need {_size(likely)} of memory, and only {_size(free)} is available.")


def check_before_writing(source: Source, model: PreTrainedModel, job: Job, scheme: Scheme | None) -> None:
    """Now that each weight's dtype is known. The self-check will hold the bundle's weights in place of the model."""
    weights = exported_parameters(model)
    size = sum(weight.numel() * _stored_itemsize(weight, job) for weight in weights)
    _check_disk(model, size, job, scheme)

    callers = in_memory(source)
    kept = set() if callers is None else {weight.data_ptr() for weight in callers.parameters()}
    freed = sum(weight.nbytes for weight in map(held, model.parameters()) if weight.data_ptr() not in kept)
    free = available_memory() + freed
    if kept:
        _check_memory(size, free, " Or save the model, delete it from memory, and export its folder.")
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    widened = sum(weight.numel() * (_stored_itemsize(weight, job) if weight in tables else 4) for weight in weights)
    if not job.target.on_gpu and free < widened and not has_kernels():
        way_out = " With twostroke's CPU kernels, 16-bit weights take half as much: run `twostroke doctor`."
        _check_memory(widened, free, way_out)


def _count_held_in_fp32(source: Source, model: PreTrainedModel, job: Job, stored_share: float | None) -> int:
    """How many of its weights loading will hold in 32 bits. `stored_share` of them are stored so."""
    stored_in_fp32 = round(model.num_parameters() * (stored_share or 0))
    if job.dtype != "fp32":
        return stored_in_fp32 if isinstance(source, SavedAdapter) else 0  # a base is never rounded before the merge
    if getattr(model.config, "quantization_config", None):
        return model.num_parameters()
    if isinstance(source, SavedAdapter):
        return max(stored_in_fp32, sum(weight.numel() for weight in adapted_weights(source, model)))
    return stored_in_fp32


def _check_memory(weights: int, free: float, other_way_out: str = "") -> None:
    least = weights + min(_LEAST_EXTRA, weights / 4)
    if free < least and os.environ.get(SWITCH) != "0":
        raise TwostrokeError(
            f"this export needs at least {_size(least)} of memory, quantized or not, for {_size(weights)} of weights, "
            f"and {_size(free)} is available. Free some, or export on a larger machine and copy the bundle."
            f"{other_way_out} If the system has more than it reports, set {SWITCH}=0."
        )


def _check_disk(model: PreTrainedModel, weights: int, job: Job, scheme: Scheme | None) -> None:
    """Rounded weights are written beside the unrounded ones, first to a scratch file and then to the bundle."""
    least: float = weights
    if scheme:
        exported = exported_parameters(model)
        least += 2 * sum(weight.numel() for weight in exported) * _ROUNDED_BYTES[scheme]
        least += ENOUGH_SEEN * least_bytes_per_token(model, exported)
    free = shutil.disk_usage(job.folder).free
    if free < least:
        raise TwostrokeError(
            f"this export needs at least {_size(least)} of disk, and {_size(free)} is free where the bundle goes. "
            "Free some, or write the bundle to another disk."
        )


def _is_always_wide(job: Job) -> bool:
    return job.target.on_gpu and job.dtype == "fp32"


def _share_in_fp32(name: str, subfolder: str) -> float | None:
    """Of the stored matrices' floats. None if there are no safetensors, or if loading them will say what is wrong."""
    with suppress(Exception):
        tensors = stored_tensors(name, subfolder).values()
        matrices = [each for each in tensors if each.shape[1:] and each.dtype.startswith(("F", "BF"))]
        in_fp32 = sum(math.prod(each.shape) for each in matrices if each.dtype == "F32")
        return in_fp32 / sum(math.prod(each.shape) for each in matrices)
    return None


def _stored_itemsize(weight: torch.Tensor, job: Job) -> int:
    if _is_always_wide(job):
        return 4
    sample = held(weight)
    while sample.ndim > 1 and sample.numel():
        sample = sample[-1]
    sample = sample.flatten()[:_SAMPLE]
    return 2 if any(torch.equal(sample.to(dtype).to(sample.dtype), sample) for dtype in NARROW) else 4


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
