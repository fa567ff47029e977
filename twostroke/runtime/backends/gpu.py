"""One GPU, through pycuda: its primary context, a stream, memory and CUDA graphs."""

import importlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from twostroke.errors import TwostrokeError, UnavailableError, summary

OUT_OF_MEMORY = "the GPU is out of memory. Lower max_batch, max_length or cache_bytes, or use engines built as shared."
# CU_STREAM_NON_BLOCKING: torch's work on the default stream neither waits for ours nor breaks a capture.
_NON_BLOCKING = 1
_DISABLE_TIMING = 2  # CU_EVENT_DISABLE_TIMING


class OutOfMemoryError(TwostrokeError):
    pass


class DeviceLostError(TwostrokeError):
    """After a fault in a kernel, CUDA fails every later call of the process."""


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    sm: int
    memory: int


def find_gpu(device: str | int | None = None) -> Gpu:
    """Creates no context."""
    number = "0" if device in (None, "cuda") else str(device).removeprefix("cuda:")
    if not number.isdecimal():
        raise TwostrokeError(f'there is no GPU called {device!r}. Pass device="cuda:0", or a number.')
    cuda = _driver()
    try:
        cuda.init()
        count = cuda.Device.count()
    except cuda.Error as error:
        raise UnavailableError(f"CUDA finds no GPU ({summary(error)}). Check nvidia-smi.") from error
    if int(number) >= count:
        raise UnavailableError(f"there is no GPU {number}: CUDA finds {count}. Pass another device.")
    found = cuda.Device(int(number))
    major, minor = found.compute_capability()
    if major < 8:
        raise UnavailableError(f"{found.name()} is sm_{major}{minor}, and twostroke needs sm_80 or later.")
    return Gpu(int(number), found.name(), 10 * major + minor, found.total_memory())


class Device:
    """Every method but `active` and `close` is for use inside `active`. All work goes to one stream."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._cuda = _driver()
        self._context = _primary_context(self._cuda, gpu.index)
        self._owned = _Owned()
        # pycuda can free a thing only while its context is current, so nothing is left to the garbage collector.
        self.close = weakref.finalize(self, self._owned.release, self._context)
        with self.active():
            self._owned.stream = self._cuda.Stream(_NON_BLOCKING)
            self.stream: int = self._owned.stream.handle

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes the context current on the calling thread, and then gives that thread back what it had."""
        self._context.push()
        try:
            yield
        except self._cuda.MemoryError as error:
            raise OutOfMemoryError(OUT_OF_MEMORY) from error
        except self._cuda.Error as error:
            if self._is_lost():
                raise DeviceLostError(f"CUDA failed for good: {summary(error)}. Restart the process.") from error
            raise TwostrokeError(f"CUDA failed: {summary(error)}.") from error
        finally:
            self._context.pop()

    def on_close(self, release: Callable[[], object]) -> None:
        """Calls `release` with the context current and the stream idle, before any memory is freed."""
        self._owned.callbacks.append(release)

    def free_bytes(self) -> int:
        return int(self._cuda.mem_get_info()[0])

    def allocate(self, size: int) -> int:
        """The address of that many zero bytes."""
        allocation = self._cuda.mem_alloc(max(size, 1))
        self._owned.memory[int(allocation)] = allocation
        self._cuda.memset_d8_async(int(allocation), 0, max(size, 1), self._owned.stream)
        return int(allocation)

    def free(self, address: int) -> None:
        self.synchronize()
        self._owned.memory.pop(address).free()

    def pinned(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        array: NDArray[Any] = self._cuda.pagelocked_empty(shape, np.dtype(dtype))
        self._owned.pinned.append(array.base)
        array.fill(0)
        return array

    def upload(self, address: int, pinned: NDArray[Any]) -> None:
        self._cuda.memcpy_htod_async(address, pinned, self._owned.stream)

    def download(self, pinned: NDArray[Any], address: int) -> None:
        self._cuda.memcpy_dtoh_async(pinned, address, self._owned.stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        self._cuda.memcpy_dtod_async(destination, source, size, self._owned.stream)

    def copy_rows(self, destination: tuple[int, int], source: tuple[int, int], size: int, rows: int) -> None:
        """Each side is an address, and the bytes from one row to the next."""
        copy = self._cuda.Memcpy2D()
        copy.set_dst_device(destination[0])
        copy.set_src_device(source[0])
        copy.dst_pitch = destination[1]
        copy.src_pitch = source[1]
        copy.width_in_bytes = size
        copy.height = rows
        copy(self._owned.stream)

    def synchronize(self) -> None:
        self._owned.stream.synchronize()

    def event(self) -> int:
        self._owned.events.append(self._cuda.Event(_DISABLE_TIMING))
        return len(self._owned.events) - 1

    def record(self, event: int) -> None:
        self._owned.events[event].record(self._owned.stream)

    def wait(self, event: int) -> None:
        """For the work that came before its last `record`, if it has had one."""
        self._owned.events[event].synchronize()

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """What replays the work that `enqueue` puts on the stream, until `drop_graphs`. None of it runs now."""
        from cuda.bindings import driver

        try:
            # Relaxed, so that another thread's allocation does not end the capture.
            _checked(
                driver.cuStreamBeginCapture(self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            )
            try:
                enqueue()
            finally:
                ended = driver.cuStreamEndCapture(self.stream)
            graph = _checked(ended)
            try:
                executable = _checked(driver.cuGraphInstantiate(graph, 0))
            finally:
                driver.cuGraphDestroy(graph)
        except (TwostrokeError, self._cuda.Error) as error:
            warnings.warn(f"decoding runs without a CUDA graph, and so more slowly: {error}", stacklevel=1)
            return enqueue
        self._owned.graphs.append(lambda: driver.cuGraphExecDestroy(executable))
        stream = self.stream
        return lambda: _checked(driver.cuGraphLaunch(executable, stream))

    def drop_graphs(self) -> None:
        self.synchronize()
        _call_all(self._owned.graphs)

    def _is_lost(self) -> bool:
        try:
            if self._owned.stream:
                self.synchronize()
        except self._cuda.Error:
            return True
        return False


class _Owned:
    def __init__(self) -> None:
        self.stream: Any = None
        self.memory: dict[int, Any] = {}
        self.pinned: list[Any] = []
        self.events: list[Any] = []
        self.graphs: list[Callable[[], object]] = []
        self.callbacks: list[Callable[[], object]] = []

    def release(self, context: Any) -> None:
        context.push()
        try:
            if self.stream:
                self.stream.synchronize()
        except _driver().Error:
            pass  # a failed launch has been reported by the step that made it
        finally:
            _call_all(self.graphs)
            _call_all(self.callbacks)
            while self.memory:
                self.memory.popitem()[1].free()
            while self.pinned:
                self.pinned.pop().free()
            self.events.clear()
            self.stream = None
            context.pop()


def _call_all(callbacks: list[Callable[[], object]]) -> None:
    while callbacks:
        callbacks.pop()()


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise TwostrokeError(f"CUDA failed: {status.name}.")
    return values[0] if values else None


@cache
def _primary_context(cuda: Any, index: int) -> Any:
    """The context that torch uses too. It is kept for good: pycuda's way of releasing one leaves it current."""
    try:
        return cuda.Device(index).retain_primary_context()
    except cuda.Error as error:
        raise TwostrokeError(f"cannot use GPU {index}: {summary(error)}.") from error


def _driver() -> Any:
    install = "python scripts/install_pycuda.py"
    try:
        return importlib.import_module("pycuda.driver")
    except ModuleNotFoundError as error:
        raise UnavailableError(f'pycuda is not installed. In a clone: {install}; pip install ".[gpu]".') from error
    except ImportError as error:
        if "undefined symbol: cu" in str(error):
            raise UnavailableError(
                f"pycuda was compiled for a newer CUDA than this driver's. Compile it again, in a clone: {install}."
            ) from error
        raise UnavailableError(f"pycuda finds no NVIDIA driver ({summary(error)}). Check nvidia-smi.") from error
