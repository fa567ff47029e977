"""Where a case's arrays live while a kernel runs. Nothing here imports torch until it is asked for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from twostroke.plugins.binding import Kernels


class WrongResultError(AssertionError):
    pass


def require(holds, message):
    if not holds:
        raise WrongResultError(message)


class Buffer(NamedTuple):
    address: int
    read: Callable[[], np.ndarray]  # also keeps the memory alive


class Host:
    """For the host build. Each buffer is an allocation of its own, so that AddressSanitizer guards its ends."""

    def __init__(self, library):
        self.kernels = Kernels(library)

    def put(self, array):
        own = np.array(array, order="C")
        return Buffer(own.ctypes.data, lambda: own)

    def launch(self, call):
        self.kernels.launch(call, 0)


class Torch:
    def __init__(self, library, name="cuda"):
        self.kernels, self.name = Kernels(library), name

    def put(self, array):
        import torch

        tensor = torch.tensor(np.ascontiguousarray(array).reshape(-1).view(np.uint8), device=self.name)
        return Buffer(tensor.data_ptr(), lambda: tensor.cpu().numpy().view(array.dtype).reshape(array.shape))

    def launch(self, call):
        import torch

        self.kernels.launch(call, torch.cuda.current_stream().cuda_stream if self.name == "cuda" else 0)


def poison(size):
    """Bytes that are NaN in every floating-point type."""
    return np.full(size, 0xFF, np.uint8)
