"""Builds a bundle's engines or CPU kernels ahead of its first load, and ships them to other hosts."""

from pathlib import Path
from typing import get_args

from twostroke.bundle.integrity import pinned, verify
from twostroke.bundle.manifest import Bundle, DecoderManifest
from twostroke.deploy import PathLike, cached_engines, check_counts, check_once, checked_limits, runs_as_it_is
from twostroke.errors import TwostrokeError, UnavailableError, brief
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import Gpu, find_gpu
from twostroke.runtime.backends.onnxruntime.install import check_onnxruntime
from twostroke.runtime.backends.tensorrt.spec import AttentionKind, Layout
from twostroke.runtime.batch import Limits
from twostroke.runtime.cores import usable_cores
from twostroke.runtime.placement import Placement
from twostroke.runtime.prompts import is_integer


def build(
    path: PathLike,
    out: PathLike | None = None,
    *,
    engines: Layout | None = None,
    attention: AttentionKind | None = None,
    max_batch: int | None = None,
    max_length: int | None = None,
    device: str | int | None = None,
    sm: int | None = None,
) -> Path:
    """Builds a tensorrt bundle's engines, or a cpu bundle's kernels, into the per-user cache, and says where they are.

    All the settings after `out` are for a tensorrt bundle.

    Args:
        out: A folder to write them to as well, with all else that a host with no compiler needs.
        attention: The default is "plugin".
        sm: The GPU architecture to build for, such as 89. The default is that of this machine's GPU. With no GPU,
            which takes TensorRT-RTX, the default is every card that it supports.
    """
    check_counts(max_batch=max_batch, max_length=max_length)
    if engines not in (None, *get_args(Layout)) or attention not in (None, *get_args(AttentionKind)):
        raise TwostrokeError('engines is "split" or "shared", and attention is "plugin" or "native".')
    folder = None if out is None else Path(out).expanduser()
    with pinned(path) as bundle:
        check_onnxruntime()
        if bundle.target.backend == "tensorrt":
            limits = checked_limits(bundle, max_batch, max_length)
            return _build_engines(bundle, folder, limits, engines, attention or "plugin", device, sm)
        device = None if device == "cpu" else device
        return _build_cpu_kernels(
            bundle,
            folder,
            engines=engines,
            attention=attention,
            max_batch=max_batch,
            max_length=max_length,
            device=device,
            sm=sm,
        )


def _build_cpu_kernels(bundle: Bundle, out: Path | None, **tensorrt_settings: object) -> Path:
    from twostroke.cpu_kernels import shipping

    if not shipping.can_use_kernels(bundle):
        raise TwostrokeError(
            f"there is nothing to build: {runs_as_it_is(bundle)}. Load it, or export the model with --target tensorrt."
        )
    for name, value in tensorrt_settings.items():
        if value is not None:
            flag = "--" + name.replace("_", "-")
            raise TwostrokeError(f"{flag} ({name}=) is for TensorRT's engines, and this is a cpu bundle. Leave it out.")
    if out is not None:
        shipping.check_shippable(out)
    verify(bundle)

    progress = Progress()
    if out is None:
        library = shipping.fill_cache(bundle)
        progress(f"the {library.instructions} kernels and the graph for them are in {library.path.parent}")
        return library.path.parent
    shipping.ship(bundle, out, usable_cores(), progress)
    progress(f"the kernels are in {out}")
    return out


def _build_engines(
    bundle: Bundle,
    out: Path | None,
    limits: Limits,
    layout: Layout | None,
    attention: AttentionKind,
    device: str | int | None,
    sm: int | None,
) -> Path:
    from twostroke.checker.plan import plan_for_cpp
    from twostroke.runtime.backends.tensorrt import shipping

    progress = Progress()
    gpu, absence = _gpu_to_build_on(device, sm)
    if out is not None:
        shipping.check_shippable(out)
    verify(bundle)

    built = cached_engines(bundle, gpu, limits, progress, layout, attention, sm=sm)
    if gpu:
        check_once(Placement(bundle, gpu, built), progress)
    else:
        progress(f"the engines are UNCHECKED, and their first load will check them. They cannot run here: {absence}")
    if out is not None:
        is_decoder = isinstance(bundle.manifest, DecoderManifest)
        check = plan_for_cpp(bundle, built.spec.limits) if is_decoder else None
        shipping.ship(bundle, built, check, out, progress)
    progress(f"the engines are in {out or built.path}")
    return out or built.path


def _gpu_to_build_on(device: str | int | None, sm: int | None) -> tuple[Gpu | None, UnavailableError | None]:
    """The GPU, or why there is none."""
    from twostroke.runtime.backends.tensorrt.library import load_tensorrt

    if sm is not None and not (is_integer(sm) and 80 <= sm < 1000):
        raise TwostrokeError(f"sm is a compute capability of 80 or more, such as 89 for 8.9, not {brief(sm)}.")
    library = load_tensorrt()
    try:
        gpu = find_gpu(device)
    except UnavailableError as absence:
        if device is not None:
            raise
        if not library.is_rtx:
            raise UnavailableError(f"{absence} Only tensorrt-rtx builds engines without a GPU.") from absence
        if sm is not None:
            library.check_architecture(sm, f"sm_{sm}")
        return None, absence
    if sm not in (None, gpu.sm):
        way_out = "Leave out --sm, or choose such a GPU with --device."
        if library.is_rtx:
            way_out += " To build without a GPU, set CUDA_VISIBLE_DEVICES to nothing."
        raise TwostrokeError(f"sm_{sm} was asked for, and {gpu.name} is sm_{gpu.sm}. {way_out}")
    library.check_gpu(gpu)
    return gpu, None
