"""Makes the unmerged model the reference of a bundle that an adapter was merged into."""

from collections.abc import Iterable

import msgspec
import numpy as np
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.integrity import file_sizes
from twostroke.bundle.manifest import Bundle, DecoderManifest, Manifest
from twostroke.bundle.reference import Calls, Reference, relative_error
from twostroke.checker.comparison import live_model
from twostroke.checker.tolerances import GPU_MARGIN
from twostroke.progress import Progress

Floats = NDArray[np.float32]


def record_unmerged(bundle: Bundle, source: object, progress: Progress) -> Manifest:
    """Replaces the outputs that export recorded from the merged model, which need no longer be in memory."""
    from twostroke.exporter.eager import record_calls, record_reference
    from twostroke.exporter.encoder_outputs import run_unpacked
    from twostroke.exporter.quiet import quiet
    from twostroke.exporter.source import TORCH_DTYPES

    manifest = bundle.manifest
    file = bundle.path / names.REFERENCE
    model = live_model(manifest, source)
    with quiet():
        if isinstance(manifest, DecoderManifest):
            merged = Reference.load(file)
            logits = record_reference(model, merged.cases, progress).logits
            rows = zip(np.concatenate(merged.logits), np.concatenate(logits), strict=True)
            Reference(merged.cases, logits, _with_rounding(merged.torch_errors, rows)).save(file)
        else:
            calls = Calls.load(file)
            found = record_calls(model, TORCH_DTYPES[manifest.dtype], run_unpacked, calls.inputs, progress).outputs
            outputs = [{name: whole[name] for name in kept} for kept, whole in zip(calls.outputs, found, strict=True)]
            pairs = [(kept[name], own[name]) for kept, own in zip(calls.outputs, outputs, strict=True) for name in kept]
            Calls(calls.inputs, outputs, _with_rounding(calls.torch_errors, pairs)).save(file)
    return msgspec.structs.replace(manifest, files=file_sizes(bundle.path))


def _with_rounding(torch_errors: Floats, merged_and_unmerged: Iterable[tuple[Floats, Floats]]) -> Floats:
    """Rounding the merged weights to 16 bits is one more of torch's own errors.

    It counts only up to what a GPU is allowed, so that a wrong merge cannot excuse itself. In fp32 that is nothing.
    """
    rounding = max(relative_error(merged, unmerged) for merged, unmerged in merged_and_unmerged)
    least = min(float(np.median(torch_errors)) + rounding, GPU_MARGIN * float(torch_errors.max()))
    return np.maximum(torch_errors, np.float32(least))
