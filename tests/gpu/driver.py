"""A strict stand-in for pycuda and for cuda-bindings' stream capture, over host memory.

It holds its caller to CUDA's rules. Work is deferred until the stream is synchronised, so a missing wait gives stale
data. Fresh memory is NaN. Every address must lie in a live allocation, and every call needs the context current.
"""

import ctypes
import gc
import inspect
import itertools
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

STREAM = 0x57EA  # one that is always there


class Error(Exception):
    pass


class OutOfMemoryError(Error):
    pass


class Allocation:
    def __init__(self, driver, size, table):
        self._driver, self._table, self.size = driver, table, size
        self._bytes = np.full(size + 256, 0xFF, np.uint8)
        start = -self._bytes.ctypes.data % 256
        self.address = self._bytes.ctypes.data + start
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (self.address, False)}
        table[self.address] = self
        driver.allocations += 1

    def __int__(self):
        return self.address

    def free(self):
        self._driver.require_context()
        assert not self._driver.queue, "memory was freed under pending work"
        del self._table[self.address]
        self._bytes.fill(0xFF)


class _ThreadState(threading.local):
    depth, stream, capture, running = 0, STREAM, None, False


class Driver:
    """Stands in for the module pycuda.driver."""

    Error, MemoryError = Error, OutOfMemoryError

    def __init__(self):
        self.device_memory, self.pinned_memory, self.graphs = {}, {}, {}
        self._queues, self._handles = {STREAM: []}, itertools.count(STREAM + 1)
        self._threads, self._lock, self._pushes = _ThreadState(), threading.RLock(), 0
        self._working = threading.RLock()  # the host build of the kernels runs one at a time
        self.reset()

    def reset(self):
        self.name, self.capability, self.total, self.can_capture = "Stand-in", (8, 9), 2**32, True
        self.allocations = self.replays = 0
        self.has_faulted = False
        self.transfers = []  # the bytes of each copy across the bus

    # What the stand-ins themselves use

    @property
    def depth(self):
        return self._threads.depth

    @property
    def capture(self):
        return self._threads.capture

    @property
    def queue(self):
        """Of the stream that this thread used last."""
        return self._queues[self._threads.stream]

    def require_context(self):
        assert self.depth, "no context is current on this thread"

    def submit(self, stream, work):
        handle = int(getattr(stream, "handle", stream))
        if self._threads.running or self.capture is not None:
            assert handle == self._threads.stream, "work went to another stream"
        if self._threads.running:
            return work()
        self.require_context()
        self._threads.stream = handle
        return (self.queue if self.capture is None else self.capture).append(work)

    @contextmanager
    def active(self):
        """For a test that is its own caller: the context is current, and the block's work is done at its end."""
        self._move(1)
        try:
            yield
            self._synchronize()
        finally:
            self._move(-1)

    def view(self, address, size, table=None):
        table = self.device_memory if table is None else table
        assert any(start <= address and address + size <= start + each.size for start, each in table.items()), (
            f"{size} bytes at {address:#x} are in no live allocation"
        )
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def _pinned_view(self, array):
        assert array.flags.c_contiguous
        self.transfers.append(array.nbytes)
        return self.view(array.ctypes.data, array.nbytes, self.pinned_memory)

    def _synchronize(self, handle=STREAM, mark=None):
        """Runs a stream's work: all of it, or no further than an event's mark."""
        self.require_context()
        assert self.capture is None, "a stream cannot be synchronised while it is captured"
        if self.has_faulted:
            self._threads.stream = handle
            self._queues[handle].clear()
            raise Error("an illegal memory access was encountered")
        queue, self._threads.stream, self._threads.running = self._queues[handle], handle, True
        try:
            with self._working:
                while queue and (mark is None or mark in queue):
                    queue.pop(0)()
        except BaseException:
            queue.clear()
            raise
        finally:
            self._threads.running = False

    def _move(self, by):
        self._threads.depth = self.depth + by
        assert self.depth >= 0
        # A dead model's finalizer must not run in the middle of another's step, whose thread has one state.
        with self._lock:
            self._pushes += by
            (gc.disable if self._pushes else gc.enable)()

    # pycuda.driver

    def init(self):
        self.initialised = True

    @property
    def Device(self):  # noqa: N802
        def device(index):
            assert self.initialised
            assert index == 0
            context = SimpleNamespace(push=lambda: self._move(1), pop=lambda: self._move(-1))
            facts = {"name": self.name, "compute_capability": self.capability, "total_memory": self.total}
            facts["retain_primary_context"] = context
            return SimpleNamespace(**{name: lambda value=value: value for name, value in facts.items()})

        device.count = lambda: 1
        return device

    def Stream(self, flags):  # noqa: N802
        self.require_context()
        assert flags == real.CUstream_flags.CU_STREAM_NON_BLOCKING
        handle = next(self._handles)
        self._queues[handle] = []
        return SimpleNamespace(handle=handle, synchronize=partial(self._synchronize, handle))

    def Event(self, flags):  # noqa: N802
        self.require_context()
        assert flags == real.CUevent_flags.CU_EVENT_DISABLE_TIMING
        recorded = []

        def record(stream):
            assert self.capture is None
            recorded[:] = [stream.handle, lambda: None]
            self.submit(*recorded)

        return SimpleNamespace(record=record, synchronize=lambda: recorded and self._synchronize(*recorded))

    def mem_get_info(self):
        self.require_context()
        return self.total - sum(each.size for each in self.device_memory.values()), self.total

    def mem_alloc(self, size):
        assert type(size) is int
        assert size > 0
        assert self.capture is None
        if size > self.mem_get_info()[0]:
            raise OutOfMemoryError("cuMemAlloc failed: out of memory")
        return Allocation(self, size, self.device_memory)

    def pagelocked_empty(self, shape, dtype):
        self.require_context()
        allocation = Allocation(self, int(np.prod(shape)) * dtype.itemsize, self.pinned_memory)
        allocation.__array_interface__ |= {"shape": tuple(np.atleast_1d(shape).tolist()), "typestr": dtype.str}
        return np.asarray(allocation)

    def memset_d8_async(self, address, byte, size, stream):
        self.submit(stream, lambda: self.view(address, size).fill(byte))

    def memcpy_htod_async(self, address, array, stream):
        assert type(address) is int
        self.submit(stream, lambda: np.copyto(self.view(address, array.nbytes), self._pinned_view(array)))

    def memcpy_dtoh_async(self, array, address, stream):
        assert type(address) is int
        self.submit(stream, lambda: np.copyto(self._pinned_view(array), self.view(address, array.nbytes)))

    def memcpy_dtod_async(self, destination, source, size, stream):
        self.submit(stream, lambda: np.copyto(self.view(destination, size), self.view(source, size)))

    def Memcpy2D(self):  # noqa: N802
        driver = self

        class Copy:
            __slots__ = ("dst", "dst_pitch", "height", "src", "src_pitch", "width_in_bytes")

            def set_dst_device(self, address):
                self.dst = address

            def set_src_device(self, address):
                self.src = address

            def __call__(self, stream):
                assert 0 < self.width_in_bytes <= min(self.dst_pitch, self.src_pitch)
                for row in range(self.height):
                    ends = self.dst + row * self.dst_pitch, self.src + row * self.src_pitch
                    driver.memcpy_dtod_async(*ends, self.width_in_bytes, stream)

        return Copy()

    # cuda.bindings.driver

    def bindings(self):
        """Replacements for its functions, which take only what the real ones' signatures do."""
        ok = real.CUresult.CUDA_SUCCESS

        def begin(stream, mode):
            assert (stream in self._queues, type(mode), self.capture) == (True, real.CUstreamCaptureMode, None)
            self._threads.stream, self._threads.capture = stream, []
            return (ok,)

        def end(stream):
            work, self._threads.capture = self.capture, None
            return (ok, work) if self.can_capture else (real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None)

        def instantiate(graph, flags):
            self.graphs[handle := object()] = list(graph)
            return ok, handle

        def launch(handle, stream):
            self.replays += 1
            for work in self.graphs[handle]:
                self.submit(stream, work)
            return (ok,)

        functions = {
            "cuStreamBeginCapture": begin,
            "cuStreamEndCapture": end,
            "cuGraphInstantiate": instantiate,
            "cuGraphDestroy": lambda graph: (graph.clear(), ok)[1:],
            "cuGraphLaunch": launch,
            "cuGraphExecDestroy": lambda handle: (self.graphs.pop(handle), ok)[1:],
            "cuMemcpyDtoDAsync": lambda *arguments: (self.memcpy_dtod_async(*arguments), ok)[1:],
        }

        def checked(function, signature):
            def call(*arguments):
                signature.bind(*arguments)
                self.require_context()
                return function(*arguments)

            return call

        return {name: checked(each, inspect.signature(getattr(real, name))) for name, each in functions.items()}
