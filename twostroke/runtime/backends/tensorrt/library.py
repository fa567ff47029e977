"""Imports TensorRT or TensorRT-RTX, with the plugin registered and the log captured."""

import ctypes
import importlib
import os
import platform
import shutil
import subprocess
import threading
from collections import deque
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from twostroke.cuda_driver import driver_cuda, driver_runs, too_new, update_driver
from twostroke.errors import TwostrokeError, UnavailableError, summary
from twostroke.plugins import python_shell
from twostroke.plugins.binding import Kernels
from twostroke.plugins.compile import cached_library, kernel_library
from twostroke.plugins.nvcc import choose_nvcc
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import OUT_OF_MEMORY, Gpu
from twostroke.user_cache import cached_file, sha256_of

PACKAGES = ("tensorrt", "tensorrt_rtx")
T = TypeVar("T")


class LoadedKernels(NamedTuple):
    kernels: Kernels
    digest: str  # of the library


class TensorRT:
    def __init__(self, package: str) -> None:
        try:
            self.api: Any = importlib.import_module(package)
        except ImportError as error:
            raise UnavailableError(f"{package} cannot be imported: {summary(error)}. Install it again.") from error
        self._package = package
        self.is_rtx = package == "tensorrt_rtx"
        self.cuda = _wheel_cuda(package)
        self.version = f"{package} {self.api.__version__}"
        if not self.is_rtx and tuple(map(int, self.api.__version__.split(".")[:2])) < (10, 8):
            raise UnavailableError(f"{self.version} is too old. Install 10.8 or later.")
        self._errors: deque[str] = deque(maxlen=3)
        self.logger = _logger(self.api, self._errors)
        self._kernels: dict[int, LoadedKernels] = {}
        self._latest: Kernels | None = None
        self._thread = threading.local()
        python_shell.register(self.api, self._current_kernels)

    def check_gpu(self, gpu: Gpu) -> None:
        """Raises unless this TensorRT runs on that GPU, and on the driver."""
        self.check_architecture(gpu.sm, f"{gpu.name} (sm_{gpu.sm})")
        if self.cuda is not None and not driver_runs(self.cuda):
            wheel = f"{self._package}_cu{self.cuda}"
            raise UnavailableError(
                f"{too_new(self.version, self.cuda)}. {update_driver(self.cuda)}, or replace it: "
                f"pip uninstall {self._package} {wheel} {wheel}_bindings {wheel}_libs; {_install(self._package)}."
            )

    def check_architecture(self, sm: int, subject: str) -> None:
        if not self.is_rtx:
            return
        names = [name for name in self.api.ComputeCapability.__members__ if name.startswith("SM")]
        if f"SM{sm}" not in names:
            listed = ", ".join(name.replace("SM", "sm_") for name in names)
            unset = ", and unset TWOSTROKE_TENSORRT" if os.environ.get("TWOSTROKE_TENSORRT") else ""
            raise UnavailableError(
                f"{self.version} does not support {subject}, only {listed}. "
                f"Use tensorrt, on that GPU: {_install('tensorrt')}{unset}."
            )

    def create(self, name: str) -> Any:
        """A Builder or a Runtime. Their constructors report that CUDA did not start as a TypeError."""
        try:
            return getattr(self.api, name)(self.logger)
        except TypeError as error:
            reasons = " ".join(self._errors).rstrip(".") or summary(error)
            self._errors.clear()
            raise UnavailableError(
                f"{self.version} could not start CUDA: {reasons}. "
                f"Check nvidia-smi, and install the build for the driver's CUDA: {_install(self._package)}."
            ) from error

    def adopt_kernels(self, sm: int, content: bytes) -> None:
        """Takes that library for this architecture, unless one is loaded already. Raises OSError if it cannot."""
        from twostroke.cpu_kernels.loading import memory_file

        if sm not in self._kernels:  # from memory, so that a later change to the file reaches no running model
            self._kernels[sm] = _open_kernels(memory_file("kernels.so", content))

    def kernels_digest(self, sm: int) -> str:
        self.use_kernels(sm)
        return self._kernels[sm].digest

    def use_kernels(self, sm: int, progress: Progress | None = None) -> Kernels:
        """The kernels for this architecture, which the plugin calls from now on in this thread."""
        if sm not in self._kernels:
            self._kernels[sm] = load_kernels(sm, progress or Progress())
        kernels = self._kernels[sm].kernels
        self._thread.kernels = self._latest = kernels
        return kernels

    def require(self, result: T | None, action: str) -> T:
        """TensorRT reports a failure as False or None, and gives the reason only to its logger."""
        reasons = " ".join(self._errors)
        self._errors.clear()
        if result is None or result is False:
            if "outofmemory" in reasons.lower().replace(" ", ""):
                raise TwostrokeError(OUT_OF_MEMORY)
            raise TwostrokeError(f"TensorRT could not {action}{': ' * bool(reasons)}{reasons.rstrip('.')}.")
        return result

    def _current_kernels(self) -> Kernels:
        kernels = getattr(self._thread, "kernels", self._latest)  # the builder has threads of its own
        assert kernels is not None
        return kernels


@cache
def load_tensorrt() -> TensorRT:
    chosen = os.environ.get("TWOSTROKE_TENSORRT", "").replace("-", "_")
    if chosen and chosen not in PACKAGES:
        raise TwostrokeError(f"TWOSTROKE_TENSORRT is {chosen}. Set it to {' or '.join(PACKAGES)}.")
    for package in [chosen] if chosen else PACKAGES:
        if find_spec(package):
            return TensorRT(package)
    raise UnavailableError(
        f"TensorRT is not installed: {_install('tensorrt')}, or for an RTX card, {_install('tensorrt_rtx')}."
    )


def _install(package: str) -> str:
    """The plain names are the builds for CUDA 13."""
    suffix = "" if driver_runs(13) else f"-cu{driver_cuda()}"
    return f"pip install {package.replace('_', '-')}{suffix}"


def _wheel_cuda(package: str) -> int | None:
    """The CUDA that its wheels are for. An SDK's or a system package's does not say."""
    for cuda in 14, 13, 12, 11:
        if any(metadata.distributions(name=f"{package}_cu{cuda}_bindings")):
            return cuda
    return None


def load_kernels(sm: int, progress: Progress) -> LoadedKernels:
    try:
        return _open_kernels(kernel_library(sm, progress))
    except OSError:  # it was compiled on another system, such as one with a newer glibc
        library = kernel_library(sm, progress, again=True)
    try:
        return _open_kernels(library)
    except OSError as error:
        raise TwostrokeError(
            f"the kernels cannot be loaded: {summary(error)}. Set TWOSTROKE_CACHE to a folder that programs may run in."
        ) from error


def _open_kernels(library: Path) -> LoadedKernels:
    return LoadedKernels(Kernels(library), sha256_of(library))


def describe_compiler(sm: int | None) -> str:
    """nvcc, or the kernels that it has compiled for that GPU already."""
    try:
        nvcc = choose_nvcc(sm)
    except UnavailableError:
        library = cached_library(sm) if sm else None
        if library is None:
            raise
        return str(library)
    if not shutil.which("g++") and not (sm and cached_library(sm)):
        raise UnavailableError(f"{nvcc.path} needs g++, which is not on the PATH. Install it.")
    return f"{nvcc.path}, CUDA {nvcc.cuda}"


def _logger(trt: Any, errors: deque[str]) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message.strip())

    return Logger()


@cache
def name_the_rtx_library() -> None:
    """RTX's parser aborts the process on a plugin node unless libtensorrt_rtx.so opens. The wheel has only .so.1.

    So this loads an empty library of that name, which depends on the real one.
    """
    if (spec := find_spec("tensorrt_rtx_libs")) and spec.origin:
        real = Path(spec.origin).with_name("libtensorrt_rtx.so.1")
        command = ["cc", "-shared", "-Wl,-soname,libtensorrt_rtx.so,--no-as-needed", str(real), "-o"]
        name = f"rtx-alias-{platform.machine()}.so"
        try:
            alias = cached_file(name, lambda out: subprocess.run([*command, str(out)], check=True))
        except (OSError, subprocess.CalledProcessError) as error:
            raise UnavailableError(f"building with TensorRT-RTX needs a C compiler ({error}). Install gcc.") from error
        ctypes.CDLL(str(alias))
