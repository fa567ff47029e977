"""Export as a whole: write a bundle, check it against torch, and only then publish it."""

import gc
import os
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, DType, Target, write_json
from twostroke.bundle.publish import check_bundle_replaceable, publishing
from twostroke.doctor import best_target
from twostroke.errors import BundleError, TwostrokeError, UnsupportedModelError, needs_export_extra
from twostroke.progress import Progress
from twostroke.runtime.placement import Placement

if TYPE_CHECKING:
    from twostroke.export.source import Source


def export_model(
    source: "Source",
    out: str | os.PathLike[str],
    target: Target | None = None,
    *,
    dtype: DType | None = None,
    tokenizer: object = None,
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Exports a causal language model to a bundle, and returns the bundle's path.

    Args:
        source: A hub id, a folder, or a transformers model, which is left as it was.
        target: "cpu", "cuda" or "tensorrt". The default is the best that this machine can run.
        dtype: "fp32", "fp16" or "bf16". The default is fp32 on the CPU, and on a GPU fp16, or bf16 if the model is.
        tokenizer: A loaded tokenizer, a hub id or a folder. The default goes by the model's name.
        force: Whether to replace a bundle that is already at `out`.
        progress: Whether to report each stage on standard error.
    """
    from twostroke.parity.compare import compare_with_reference

    say = Progress(progress)
    if target is None:
        target = best_target()
        say(f"chose the target {target}, the best that this machine can run")
    for name, value, choices in ("target", target, get_args(Target)), ("dtype", dtype, get_args(DType)):
        if value is not None and value not in choices:
            raise TwostrokeError(f"there is no {name} {value!r}. Choose one of {', '.join(choices)}.")
    if (target, dtype) == ("cuda", "fp32"):
        raise TwostrokeError("onnxruntime has no fp32 attention for CUDA. Choose fp16 or bf16, or the tensorrt target.")

    with publishing(Path(out), lambda existing: check_bundle_replaceable(existing, force)) as folder:
        with needs_export_extra():
            from twostroke.export.write import write_bundle
        manifest = write_bundle(source, tokenizer, target, dtype, folder, say)
        gc.collect()  # the torch model's cycles: its memory is needed for the check

        say("checking the bundle against torch")
        refusal = f"cannot export {manifest.model_type}"
        try:
            report = compare_with_reference(Placement(Bundle(folder, manifest)))
        except BundleError as error:
            raise UnsupportedModelError(f"{refusal}: onnxruntime rejects its graph ({error.__cause__}).") from error
        if not report.passed:
            raise UnsupportedModelError(f"{refusal}: its graphs do not give torch's logits.\n{report}")
        write_json(folder / names.MANIFEST, manifest)  # last: without it, nothing loads
    say(f"published {out}: {report.headline()}")
    return Path(out)
