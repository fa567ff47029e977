"""A folder of engines for another host, with the kernels that they call, so that it needs no compiler."""

import hashlib
import re
import shutil
from functools import partial
from pathlib import Path

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, DecoderManifest, write_json
from twostroke.bundle.publish import publishing
from twostroke.bundle.shipped import check_holds_only, read_checked
from twostroke.cuda_driver import driver_runs, too_new
from twostroke.errors import TwostrokeError, UnavailableError, summary
from twostroke.plugins.compile import KERNELS, cuda_of, kernel_library
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import Gpu
from twostroke.runtime.backends.tensorrt import store
from twostroke.runtime.backends.tensorrt.library import load_tensorrt
from twostroke.runtime.backends.tensorrt.spec import CheckPlan, EngineSpec
from twostroke.runtime.backends.tensorrt.store import INDEX, Engines, ForCpp, Index, ShippedKernels
from twostroke.user_cache import file_digest

_OWN_FILE = re.compile(r"(prefill|decode|shared|model)\.engine|kernels-sm\d+\.so")
_RTX_FAMILIES = (80, 120)  # code for these runs on every card that both TensorRT-RTX and the kernels support


check_shippable = partial(check_holds_only, INDEX, _OWN_FILE)


def ship(bundle: Bundle, engines: Engines, check: CheckPlan | None, out: Path, progress: Progress) -> None:
    """`check` is for a decoder."""
    libraries = _libraries(engines.spec.sm, progress) if store.needs_kernels(bundle) else {}
    with publishing(out, check_shippable) as staged:
        files = {}
        for name in engines.spec.engines:
            shutil.copyfile(engines.path / name, staged / name)
            files[name] = file_digest(engines.path / name)
        listed = []
        for sm, file in libraries.items():
            content = file.read_bytes()
            kernels = ShippedKernels(sm, cuda_of(file)[0], hashlib.sha256(content).hexdigest())
            (staged / kernels.file).write_bytes(content)
            listed.append(kernels)
        for_cpp = _for_cpp(bundle, engines.spec, check) if check else None
        write_json(staged / INDEX, Index(engines.spec, files, tuple(listed), for_cpp))


def _for_cpp(bundle: Bundle, spec: EngineSpec, check: CheckPlan) -> ForCpp:
    manifest = bundle.manifest_as(DecoderManifest)
    sources = (names.WEIGHTS, *manifest.graphs, names.REFERENCE)
    return ForCpp(
        bundle_files={name: file_digest(bundle.file(name)) for name in sources},
        kernels_header=file_digest(KERNELS / "twostroke.h"),
        step_tokens=spec.limits.step_tokens,
        max_tokens=spec.max_tokens,
        table_width=spec.table_width(manifest),
        max_pages=spec.max_pages(manifest),
        check=check,
    )


def _libraries(sm: int | None, progress: Progress) -> dict[int, Path]:
    if sm is not None:
        return {sm: kernel_library(sm, progress)}
    libraries = {}
    for family in _RTX_FAMILIES:
        try:
            libraries[family] = kernel_library(family, progress)
        except UnavailableError as error:  # nobody asked for this card, so the others' engines are still shipped
            progress.warn(f"a host with an sm_{family} card will need nvcc, since {error}")
    return libraries


def shipped_engines(bundle: Bundle, folder: Path, gpu: Gpu) -> Engines:
    """Opens the folder, and loads its kernels."""
    engines = store.open_engines(folder)
    found = engines.spec
    here = store.choose_spec(bundle, gpu, found.limits, found.layout, found.attention)
    for field, subject in ("bundle", "bundle"), ("tensorrt", "TensorRT"), ("builder", "twostroke release"):
        if getattr(found, field) != getattr(here, field):
            raise TwostrokeError(f"the engines in {folder} were built for another {subject}. Build them again.")
    if found.sm not in (None, gpu.sm):
        raise TwostrokeError(f"the engines in {folder} are for {found.gpu}, not {here.gpu}. Build them again.")
    if store.needs_kernels(bundle):
        try:
            _adopt_kernels(engines, gpu.sm)
        except UnavailableError as unusable:
            _use_own_kernels(gpu.sm, unusable)
    return engines


def _adopt_kernels(engines: Engines, sm: int) -> None:
    kernels = next((each for each in engines.kernels if _runs_on(each.sm, sm)), None)
    if kernels is None:
        raise UnavailableError(f"{engines.path} holds no kernels for sm_{sm}")
    file = engines.path / kernels.file
    content = read_checked(file, kernels.sha256)
    if not driver_runs(kernels.cuda):
        raise UnavailableError(too_new(str(file), kernels.cuda))
    try:
        load_tensorrt().adopt_kernels(sm, content)
    except OSError as error:  # it was compiled on another system, such as one with a newer glibc
        raise UnavailableError(f"{file} cannot be loaded on this system ({summary(error)})") from error


def _use_own_kernels(sm: int, unusable: UnavailableError) -> None:
    try:
        load_tensorrt().use_kernels(sm)
    except UnavailableError as error:
        raise UnavailableError(
            f"{unusable}. Build the engines again, with --sm {sm}, on a system like this one. Here, {error}"
        ) from error


def _runs_on(compiled_for: int, sm: int) -> bool:
    """A GPU runs the machine code of its own major version, up to its own minor one."""
    return compiled_for // 10 == sm // 10 and compiled_for <= sm
