"""What a section gets, and how it answers. A rehearsal puts the CPU behind the same methods."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

from benchmarks.gpu.devices import Torch, require
from twostroke.errors import TwostrokeError, UnavailableError
from twostroke.plugins.compile import OLDEST_SM, find_nvcc, kernel_library
from twostroke.runtime.backends.gpu import Gpu, find_gpu

if TYPE_CHECKING:
    import torch

# A name, and a function that raises if a result is wrong, and may return figures to show.
Case = tuple[str, Callable[[], str | None]]
Work = Callable[[], object]

MISSED_TARGET = "MISSED"
_LEAST_LAUNCHES = 10  # in a timed graph, so that starting the graph counts for little


class NotRunError(Exception):
    """The machine lacks something that a section or a case needs. The message says what."""


def against_target(ratio: float, target: float) -> str:
    """The targets are set for an H100. A missed one is reported, and is not a failure."""
    return f"{ratio:.2f} (target {target:g}{'' if ratio >= target else f' {MISSED_TARGET}'})"


class Machine:
    where = "cuda"  # torch's name for the device

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @cached_property
    def torch(self) -> ModuleType:
        """torch, where it has a GPU."""
        try:
            import torch
        except ImportError as error:
            raise NotRunError("torch is not installed") from error
        if not torch.cuda.is_available():
            raise NotRunError(f"torch {torch.__version__} sees no GPU")
        return torch

    @cached_property
    def gpu(self) -> Gpu:
        """As the runtime finds it, through pycuda."""
        try:
            return find_gpu()
        except UnavailableError as error:
            raise NotRunError(str(error)) from error

    @cached_property
    def sm(self) -> int:
        major, minor = self.torch.cuda.get_device_capability()
        return 10 * major + minor

    @cached_property
    def l2_bytes(self) -> int:
        return self.torch.cuda.get_device_properties(0).L2_cache_size

    @cached_property
    def library(self) -> Path:
        try:
            return kernel_library(self.sm, print)
        except TwostrokeError as error:
            # Where there is an nvcc, kernels that do not compile are a failure.
            if find_nvcc() is None or self.sm < OLDEST_SM:
                raise NotRunError(str(error)) from error
            raise

    @cached_property
    def device(self) -> Torch:
        return Torch(self.library, self.where)

    def microseconds(self, *works: Work, is_warm: bool = False) -> float:
        """The median time of one of `works`. They run in turn from a CUDA graph, so Python's time counts for nobody."""
        cuda = self.torch.cuda
        launches: Sequence[Work] = works * -(-_LEAST_LAUNCHES // len(works))
        if not is_warm:
            works[0]()  # whatever a first call compiles or allocates cannot be captured
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            for work in launches:
                work()
        events = [cuda.Event(enable_timing=True) for _ in range(16)]
        for event in events:
            graph.replay()
            event.record()
        cuda.synchronize()
        milliseconds = median(start.elapsed_time(end) for start, end in pairwise(events[4:]))
        return 1000 * milliseconds / len(launches)

    def on_stream(self, stream: int, work: Work) -> None:
        """Sends torch's kernels to a stream that is not torch's."""
        cuda = self.torch.cuda
        with cuda.stream(cuda.ExternalStream(stream)):
            work()

    def bytes_at(self, address: int, size: int) -> "torch.Tensor":
        """A view of device memory that is not torch's."""
        interface = {"version": 2, "shape": (size,), "typestr": "|u1", "data": (address, False)}
        view = self.torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda:0")
        require(view.data_ptr() == address, "torch copied the memory that it was to view")
        return view
