"""What a section gets, and how it answers."""

import time
from functools import cached_property
from itertools import pairwise

from benchmarks.gpu.devices import Torch
from twostroke.errors import TwostrokeError
from twostroke.plugins.compile import OLDEST_SM, find_nvcc, kernel_library

SECONDS = 450  # for the whole check


class NotRunError(Exception):
    """The machine lacks something that a section needs. The message says what."""


class Machine:
    def __init__(self):
        self._deadline = time.monotonic() + SECONDS

    def seconds_left(self):
        return self._deadline - time.monotonic()

    @cached_property
    def torch(self):
        """torch, where it has a GPU."""
        try:
            import torch
        except ImportError as error:
            raise NotRunError("torch is not installed") from error
        if not torch.cuda.is_available():
            raise NotRunError(f"torch {torch.__version__} sees no GPU")
        return torch

    @cached_property
    def sm(self):
        major, minor = self.torch.cuda.get_device_capability()
        return 10 * major + minor

    @cached_property
    def library(self):
        try:
            return kernel_library(self.sm, print)
        except TwostrokeError as error:
            # Where there is an nvcc, kernels that do not compile are a failure.
            if find_nvcc() is None or self.sm < OLDEST_SM:
                raise NotRunError(str(error)) from error
            raise

    @cached_property
    def device(self):
        return Torch(self.library)

    def describe(self):
        try:
            return f"{self.torch.cuda.get_device_name()} (sm_{self.sm}), torch {self.torch.__version__}."
        except NotRunError as reason:
            return f"No GPU: {reason}."

    def microseconds(self, work):
        """The median time of `work`, replayed from a CUDA graph, so that Python's time counts for nobody."""
        cuda, repeats = self.torch.cuda, 10
        work()
        cuda.synchronize()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            for _ in range(repeats):
                work()
        events = [cuda.Event(enable_timing=True) for _ in range(16)]
        for event in events:
            graph.replay()
            event.record()
        cuda.synchronize()
        times = sorted(start.elapsed_time(end) for start, end in pairwise(events[4:]))
        return 1000 * times[len(times) // 2] / repeats


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
