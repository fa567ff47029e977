"""What this machine has, what it can run, and what to install for the rest."""

from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

from twostroke.bundle.targets import TargetName
from twostroke.cuda_driver import driver_cuda
from twostroke.errors import TwostrokeError, UnavailableError
from twostroke.runtime.backends.gpu import Gpu, find_gpu
from twostroke.runtime.backends.onnxruntime.install import check_cuda_provider, check_onnxruntime
from twostroke.version import VERSION

Need = Callable[[], str | None]  # says what it found, or raises what is missing

_PACKAGES = (
    *("torch", "transformers", "onnxscript", "onnxruntime", "onnxruntime-gpu", "polygraphy"),
    *("tensorrt", "tensorrt-cu12", "tensorrt-rtx", "tensorrt-rtx-cu12", "pycuda", "cuda-bindings"),
)


class _Finding(NamedTuple):
    passed: bool
    text: str


def best_target() -> TargetName:
    targets: tuple[TargetName, ...] = ("tensorrt", "cuda")
    for target in targets:
        if all(_find(need).passed for need in _NEEDS[target]):
            return target
    return "cpu"


def diagnosis() -> str:
    cuda = driver_cuda()
    versions = {"twostroke": VERSION, **{name: _version(name) for name in _PACKAGES}}
    versions["NVIDIA driver"] = f"for CUDA {cuda}" if cuda else None
    lines = ["Installed", *(f"  {name:<19}{version or '-'}" for name, version in versions.items())]
    lines += ["", "Can this machine"]
    for task, needs in _NEEDS.items():
        findings = [_find(need) for need in needs]
        able = all(finding.passed for finding in findings)
        lines.append(f"  {_TASKS[task]:<26}{'yes' if able else 'no'}")
        lines += [f"      {text}" for passed, text in findings if text and passed == able]
    return "\n".join([*lines, "", f"The default target is {best_target()}."])


def _find(need: Need) -> _Finding:
    try:
        return _Finding(True, need() or "")
    except TwostrokeError as error:
        return _Finding(False, str(error))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _installed(extra: str, *packages: str) -> Need:
    def need() -> None:
        missing = [package for package in packages if not _version(package)]
        if missing:
            raise UnavailableError(f'{", ".join(missing)} is not installed. In a clone: pip install ".[{extra}]".')

    return need


def _gpu() -> str:
    gpu = find_gpu()
    return f"{gpu.name}, sm_{gpu.sm}, {gpu.memory / 2**30:.0f} GiB"


def _gpu_if_any() -> Gpu | None:
    try:
        return find_gpu()
    except UnavailableError:
        return None


def _onnxruntime() -> None:
    check_onnxruntime()


def _cpu_kernels() -> str:
    check_onnxruntime()
    from onnxruntime import SessionOptions

    from twostroke.cpu_kernels.library import register_kernels

    library = register_kernels(SessionOptions(), afresh=True)
    passed = f"{library.instructions} passed its tests: {library.path}"
    return f"{passed}. Nothing faster did: {library.faults}" if library.faults else passed


def _tensorrt() -> str:
    from twostroke.runtime.backends.tensorrt.library import load_tensorrt

    library = load_tensorrt()
    gpu = _gpu_if_any()
    if gpu:
        library.check_gpu(gpu)
        if library.cuda is None:  # only starting it shows whether the driver is recent enough
            library.create("Builder")
    return library.version


def _nvcc() -> str:
    from twostroke.runtime.backends.tensorrt.library import describe_compiler

    gpu = _gpu_if_any()
    return describe_compiler(gpu.sm if gpu else None)


def _nvcc_unless_shipped() -> str:
    try:
        return _nvcc()
    except UnavailableError as error:
        raise UnavailableError(f"{error} Engines from `twostroke build -o` run without it.") from error


def _gpu_unless_rtx() -> str:
    """TensorRT-RTX builds without one, and needs a C compiler instead."""
    from twostroke.runtime.backends.tensorrt.library import name_the_rtx_library

    if not _find(_tensorrt).text.startswith("tensorrt_rtx"):
        return _gpu()
    name_the_rtx_library()
    return ""


_TASKS = {
    "export": "export a model",
    "cpu": "run a cpu bundle",
    "kernels": "use the fast CPU kernels",
    "cuda": "run a cuda bundle",
    "build": "build engines",
    "tensorrt": "run a tensorrt bundle",
}
_NEEDS: dict[str, list[Need]] = {
    "export": [_installed("export", "torch", "transformers", "onnxscript"), _onnxruntime],
    "cpu": [_onnxruntime],
    "kernels": [_cpu_kernels],
    "cuda": [_gpu, check_cuda_provider],
    "build": [_gpu_unless_rtx, _tensorrt, _nvcc],
    "tensorrt": [_gpu, _tensorrt, _nvcc_unless_shipped, _installed("gpu", "cuda-bindings")],
}
