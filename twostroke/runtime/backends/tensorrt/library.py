"""Imports TensorRT or TensorRT-RTX, with the plugin registered and the log captured."""

import ctypes
import importlib
import os
import platform
import subprocess
import threading
from collections import deque
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from twostroke.errors import TwostrokeError, UnavailableError, summary
from twostroke.plugins import python_shell
from twostroke.plugins.binding import Kernels
from twostroke.plugins.compile import INSTALL, find_nvcc, kernel_library, library_name
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import OUT_OF_MEMORY
from twostroke.user_cache import cache_root, cached_file, read_entry

PACKAGES = ("tensorrt", "tensorrt_rtx")
T = TypeVar("T")


class TensorRT:
    def __init__(self, package: str) -> None:
        try:
            self.api: Any = importlib.import_module(package)
        except ImportError as error:
            raise UnavailableError(f"{package} cannot be imported: {summary(error)}. Install it again.") from error
        self.is_rtx = package == "tensorrt_rtx"
        self.version = f"{package} {self.api.__version__}"
        if not self.is_rtx and tuple(map(int, self.api.__version__.split(".")[:2])) < (10, 8):
            raise UnavailableError(f"{self.version} is too old. Install 10.8 or later.")
        self._errors: deque[str] = deque(maxlen=3)
        self.logger = _logger(self.api, self._errors)
        self._kernels: dict[int, Kernels] = {}
        self._latest: Kernels | None = None
        self._thread = threading.local()
        python_shell.register(self.api, self._current_kernels)

    def use_kernels(self, sm: int, progress: Progress | None = None) -> Kernels:
        """The kernels for this architecture, which the plugin calls from now on in this thread."""
        if sm not in self._kernels:
            self._kernels[sm] = load_kernels(sm, progress or Progress())
        self._thread.kernels = self._latest = self._kernels[sm]
        return self._kernels[sm]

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
    raise UnavailableError("TensorRT is not installed: pip install tensorrt, or for an RTX card, tensorrt-rtx.")


def load_kernels(sm: int, progress: Progress) -> Kernels:
    try:
        return Kernels(kernel_library(sm, progress))
    except OSError:  # it was compiled on another system, such as one with a newer glibc
        library = kernel_library(sm, progress, again=True)
    try:
        return Kernels(library)
    except OSError as error:
        raise TwostrokeError(
            f"the kernels cannot be loaded: {summary(error)}. Set TWOSTROKE_CACHE to a folder that programs may run in."
        ) from error


def describe_compiler(sm: int | None) -> str:
    """nvcc, or the kernels that it has compiled for that GPU already."""
    if nvcc := find_nvcc():
        return str(nvcc)
    if sm and read_entry(library_name(sm)):
        return str(cache_root() / library_name(sm))
    raise UnavailableError(f"nvcc is not installed. {INSTALL}")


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
