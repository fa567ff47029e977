"""Export as a whole: write a bundle, check it against torch, and only then publish it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from twostroke.bundle.integrity import seal
from twostroke.bundle.manifest import Bundle, DecoderManifest, DType, Manifest, Quantization, Scheme
from twostroke.bundle.publish import check_bundle_replaceable, publishing
from twostroke.bundle.targets import TARGETS, Target, TargetName
from twostroke.doctor import best_target
from twostroke.errors import BundleError, TwostrokeError, UnsupportedModelError, needs_extra
from twostroke.host_memory import release_memory
from twostroke.progress import Progress
from twostroke.runtime.placement import Placement
from twostroke.text_file import read_text

if TYPE_CHECKING:
    import torch

    from twostroke.exporter.module_shapes import StatedAxes
    from twostroke.exporter.write import Unrounded

__all__ = ["export_model", "export_module"]

MAX_LOSS = {"generation": {"int8": 0.01, "int4": 0.15}, "encoding": {"int8": 0.005, "int4": 0.05}}


def export_model(
    source: "str | os.PathLike[str] | torch.nn.Module",
    out: str | os.PathLike[str],
    target: TargetName | None = None,
    *,
    dtype: DType | None = None,
    tokenizer: object = None,
    base: str | os.PathLike[str] | None = None,
    quantize: Scheme | None = None,
    calibration: str | os.PathLike[str] | None = None,
    max_loss: float | None = None,
    force: bool = False,
    progress: bool = True,
) -> Path:
    """Exports a decoder or an encoder to a bundle, and returns the bundle's path.

    Args:
        source: The hub id or folder of a model or a PEFT adapter. Or a transformers model, a PeftModel, a
            SentenceTransformer or a CrossEncoder, compiled or not, which is left as it was.
        target: "cpu", "cuda" or "tensorrt". The default is the best that this machine can run.
        dtype: "fp32", "fp16" or "bf16". The default is fp32 on the CPU, and on a GPU fp16, or bf16 if the model is.
        tokenizer: A loaded tokenizer, a hub id, a folder, or False for none. The default goes by the model's name.
        base: For a saved adapter, the hub id or folder of its base model. The default is the one that it names.
        quantize: "int8" or "int4". The loss is measured, printed and kept in the manifest.
        calibration: A UTF-8 text file like what the model will read, in place of the built-in text.
        max_loss: Publish nothing past this mean KL, or for an encoder this cosine distance, or past twice as much
            over any 128 tokens. See MAX_LOSS.
        force: Whether to replace a bundle that is already at `out`.
        progress: Whether to report each stage on standard error.
    """
    say = Progress(progress)
    chosen = _checked_target(target, dtype, say)
    if dtype == "fp32" and not chosen.fp32_attention:
        raise TwostrokeError("onnxruntime has no fp32 attention for CUDA. Choose fp16 or bf16, or the tensorrt target.")

    if quantize not in (None, *get_args(Scheme)):
        raise TwostrokeError(f"there is no quantization {quantize!r}. Choose int8 or int4.")
    if (calibration is not None or max_loss is not None) and not quantize:
        raise TwostrokeError("calibration and max_loss are for quantization. Add --quantize, or leave them out.")
    if max_loss is not None and not (isinstance(max_loss, int | float) and max_loss > 0):
        raise TwostrokeError(f"max_loss must be a number above 0, not {max_loss!r}.")
    text = None if calibration is None else read_text(Path(calibration))

    out = Path(out).expanduser()
    with _publishing(out, force) as folder:
        with needs_extra("export"):
            from twostroke.exporter import write
            from twostroke.exporter.quiet import quiet
            from twostroke.exporter.source import is_adapted, recognise
        with quiet():
            model = recognise(source, base)
        manifest, unrounded = write.write_model_bundle(model, tokenizer, chosen, dtype, folder, say, quantize, text)
        if is_adapted(model):
            manifest = _with_unmerged_reference(Bundle(folder, manifest), model, say)
        outcome = _check(Bundle(folder, manifest), model, say)  # before quantizing, whose error would hide a fault
        if quantize and unrounded:
            manifest, size_ratio = write.quantize(manifest, quantize, unrounded, folder, say)
            manifest = _with_16_bit_cache(manifest)
            release_memory()
            say("measuring the loss")
            manifest, outcome = _with_measured_loss(
                Bundle(folder, manifest), quantize, size_ratio, unrounded, max_loss, say
            )
        say("sealing the files")
        seal(folder, manifest)  # last: without it, nothing loads
    say(f"published {out}: {outcome}")
    return out


def export_module(
    module: "torch.nn.Module",
    inputs: Mapping[str, Any],
    out: str | os.PathLike[str],
    target: TargetName | None = None,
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
    chosen = _checked_target(target, dtype, say)

    out = Path(out).expanduser()
    with _publishing(out, force) as folder:
        with needs_extra("export"):
            from twostroke.exporter.write import write_module_bundle
        manifest = write_module_bundle(module, inputs, dynamic_axes, check_inputs, chosen, dtype, folder, say)
        outcome = _check(Bundle(folder, manifest), module, say)
        seal(folder, manifest)
    say(f"published {out}: {outcome}")
    return out


def _checked_target(target: TargetName | None, dtype: DType | None, say: Progress) -> Target:
    _check_choice("target", target, tuple(TARGETS))
    _check_choice("dtype", dtype, get_args(DType))
    if target is None:
        target = best_target()
        say(f"chose the target {target}, the best that this machine can run")
    return TARGETS[target]


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise TwostrokeError(f"there is no {name} {value!r}. Choose one of {', '.join(choices)}.")


def _publishing(out: Path, force: bool) -> AbstractContextManager[Path]:
    return publishing(out, lambda existing: check_bundle_replaceable(existing, force))


def _with_unmerged_reference(bundle: Bundle, source: object, say: Progress) -> Manifest:
    from twostroke.checker.unmerged import record_unmerged

    release_memory()  # the merged model's
    say("loading the unmerged model")
    return record_unmerged(bundle, source, say)


def _check(bundle: Bundle, source: object, say: Progress) -> str:
    from twostroke.checker.answers import compare_answers
    from twostroke.checker.comparison import Comparison
    from twostroke.checker.text import compare_text

    release_memory()  # the torch model's: the bundle's weights take its place
    refusal = f"cannot export {bundle.manifest.model_type}"
    try:
        report = Comparison(Placement(bundle), progress=say).report()
        if not report.passed:
            say("looking for the module at fault")
            report = Comparison(Placement(bundle), against=source, progress=say).report()
            raise UnsupportedModelError(f"{refusal}: its graphs do not give torch's answers.\n{report}")
    except BundleError as error:
        raise UnsupportedModelError(f"{refusal}: onnxruntime rejects its graph ({error.__cause__}).") from error
    text = compare_text(bundle)
    if text.differences:
        raise UnsupportedModelError(f"{refusal}: its saved tokenizer does not give transformers' answers. {text}.")
    difference = compare_answers(bundle)
    if difference:
        raise UnsupportedModelError(f"{refusal}: {difference}.")
    return report.headline()


def _with_16_bit_cache(manifest: Manifest) -> Manifest:
    """Only the CPU kernels have one. Where they do not run, its loss cannot be measured, so it is left in fp32."""
    from twostroke.cpu_kernels.library import has_kernels

    if not isinstance(manifest, DecoderManifest) or TARGETS[manifest.target].on_gpu or not has_kernels():
        return manifest
    return msgspec.structs.replace(manifest, cpu_cache_bits=16)


def _with_measured_loss(
    bundle: Bundle, scheme: Scheme, size_ratio: float, unrounded: "Unrounded", max_loss: float | None, say: Progress
) -> tuple[Manifest, str]:
    """Also returns the figures as a sentence. Raises if the loss is too large."""
    from twostroke.checker.comparison import Comparison
    from twostroke.checker.loss import measure_loss

    calibrated = unrounded.calibration
    losses = measure_loss(Placement(bundle), calibrated.held_out, calibrated.answers)
    worst = losses.worst_stretch()
    on_own_text = losses.first(calibrated.own_tokens)
    if on_own_text.mean > losses.mean:  # the built-in text that makes up a short one must not flatter it
        losses = on_own_text
    loss = losses.mean
    perplexity = losses.perplexity_ratio
    if perplexity is None:
        figures = f"mean cosine distance {loss:.5f}"
    else:
        figures = f"mean KL {loss:.4f} and {perplexity:.3f} times torch's perplexity"
    outcome = (
        f"{scheme} takes {size_ratio:.3f} of the fp32 bytes, with {figures} on held-out text. "
        f"Its worst stretch, positions {worst.first:,} to {worst.last:,}, has a loss of {worst.loss:.4f}"
    )
    _check_loss(loss, worst.loss, max_loss or MAX_LOSS[bundle.manifest.task][scheme], scheme, outcome)
    # Parity will hold the bundle to the errors that it has now.
    comparison = Comparison(Placement(bundle), progress=say)
    report = comparison.report()
    record = Quantization(
        scheme=scheme,
        size_ratio=size_ratio,
        loss=loss,
        perplexity_ratio=perplexity,
        max_rel_error=report.max_rel_error,
        mean_rel_error=report.mean_rel_error,
        worst_stretch=worst,
        error_by_output=comparison.error_by_output(),
        has_router=unrounded.has_router,
    )
    return msgspec.structs.replace(bundle.manifest, quantization=record), outcome


def _check_loss(mean: float, worst_stretch: float, limit: float, scheme: Scheme, outcome: str) -> None:
    """A NaN is past any limit."""
    wider = "int8 or " if scheme == "int4" else ""
    remedy = f"Use {wider}a calibration text of your own, or raise --max-loss (max_loss=)."
    if not mean <= limit:
        raise UnsupportedModelError(
            f"{outcome}. The mean is past the limit of {limit}, so nothing was published. {remedy}"
        )
    if not worst_stretch <= 2 * limit:
        raise UnsupportedModelError(
            f"{outcome}. That is past the limit for a stretch, twice the mean's {limit}, so nothing was published. "
            f"{remedy}"
        )
