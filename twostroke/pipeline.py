"""Export as a whole: write a bundle, check it against torch, and only then publish it."""

import gc
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, DType, Manifest, Target, write_json
from twostroke.bundle.publish import check_bundle_replaceable, publishing
from twostroke.doctor import best_target
from twostroke.errors import BundleError, TwostrokeError, UnsupportedModelError, needs_export_extra
from twostroke.progress import Progress
from twostroke.runtime.placement import Placement

if TYPE_CHECKING:
    import torch

    from twostroke.export.module_shapes import StatedAxes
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
    """Exports a decoder or an encoder to a bundle, and returns the bundle's path.

    Args:
        source: A hub id, a folder, or a transformers model, which is left as it was.
        target: "cpu", "cuda" or "tensorrt". The default is the best that this machine can run.
        dtype: "fp32", "fp16" or "bf16". The default is fp32 on the CPU, and on a GPU fp16, or bf16 if the model is.
        tokenizer: A loaded tokenizer, a hub id, a folder, or False for none. The default goes by the model's name.
        force: Whether to replace a bundle that is already at `out`.
        progress: Whether to report each stage on standard error.
    """
    say = Progress(progress)
    target = _checked_target(target, dtype, say)
    if (target, dtype) == ("cuda", "fp32"):
        raise TwostrokeError("onnxruntime has no fp32 attention for CUDA. Choose fp16 or bf16, or the tensorrt target.")

    def write(folder: Path) -> Manifest:
        with needs_export_extra():
            from twostroke.export.write import write_model_bundle
        return write_model_bundle(source, tokenizer, target, dtype, folder, say)

    return _publish(write, source, Path(out), force, say)


def export_module(
    module: "torch.nn.Module",
    inputs: Mapping[str, Any],
    out: str | os.PathLike[str],
    target: Target | None = None,
    *,
    dtype: DType | None = None,
    dynamic_axes: "StatedAxes | None" = None,
    check_inputs: Sequence[Mapping[str, Any]] = (),
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Exports any torch module, in evaluation mode, and leaves it as it was. The rest is as for `export_model`.

    Args:
        inputs: Example tensors, by the names of `forward`'s arguments.
        dynamic_axes: For each input, the axes that may vary, as [0, 1] or {0: "batch"}. The default is all that can.
        check_inputs: More inputs to check the graph on, beside those that are made up from the example.
    """
    say = Progress(progress)
    target = _checked_target(target, dtype, say)

    def write(folder: Path) -> Manifest:
        with needs_export_extra():
            from twostroke.export.write import write_module_bundle
        return write_module_bundle(module, inputs, dynamic_axes, check_inputs, target, dtype, folder, say)

    return _publish(write, module, Path(out), force, say)


def _checked_target(target: Target | None, dtype: DType | None, say: Progress) -> Target:
    for name, value, choices in ("target", target, get_args(Target)), ("dtype", dtype, get_args(DType)):
        if value is not None and value not in choices:
            raise TwostrokeError(f"there is no {name} {value!r}. Choose one of {', '.join(choices)}.")
    if target is None:
        target = best_target()
        say(f"chose the target {target}, the best that this machine can run")
    return target


def _publish(write: Callable[[Path], Manifest], source: object, out: Path, force: bool, say: Progress) -> Path:
    from twostroke.parity.comparison import Comparison

    with publishing(out, lambda existing: check_bundle_replaceable(existing, force)) as folder:
        manifest = write(folder)
        gc.collect()  # the torch model's cycles: its memory is needed for the check

        say("checking the bundle against torch")
        placement, refusal = Placement(Bundle(folder, manifest)), f"cannot export {manifest.model_type}"
        try:
            report = Comparison(placement).report()
            if not report.passed:
                report = Comparison(placement, against=source).report()  # which names the module at fault
                raise UnsupportedModelError(f"{refusal}: its graphs do not give torch's answers.\n{report}")
        except BundleError as error:
            raise UnsupportedModelError(f"{refusal}: onnxruntime rejects its graph ({error.__cause__}).") from error
        write_json(folder / names.MANIFEST, manifest)  # last: without it, nothing loads
    say(f"published {out}: {report.headline()}")
    return out
