"""Where the state's tensors live: on the host, always in fp32, or on a GPU."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import StateTensor
from twostroke.errors import TwostrokeError
from twostroke.runtime.backends.gpu import Device, Gpu

Shape = tuple[int, ...]
_MAP_NORESERVE = 0x4000  # Python names it from 3.13
_ONNX_TYPES = {"fp32": 1, "fp16": 10, "bf16": 16}


class Binding(NamedTuple):
    """A state tensor's past and its present, which share their memory."""

    tensor: StateTensor
    shape: Shape
    address: int


class HostMemory:
    place = ("cpu", 0)
    item_size = 4

    def __init__(self) -> None:
        self._allocated: list[NDArray[np.float32]] = []

    def onnx_type(self, tensor: StateTensor) -> int:
        return _ONNX_TYPES["fp32"]

    def entry_bytes(self, tensor: StateTensor) -> int:
        return self.item_size * tensor.entry_size

    def bindings(self, state: Sequence[StateTensor], arrays: Sequence[NDArray[np.float32]]) -> list[Binding]:
        return [Binding(tensor, array.shape, array.ctypes.data) for tensor, array in zip(state, arrays, strict=True)]

    def allocate(self, size: int) -> int:
        """The address of that many zero bytes, until `close`."""
        self._allocated.append(self.zeros((size // self.item_size,)))
        return self._allocated[-1].ctypes.data

    def copy_rows(self, destination: tuple[int, int], source: tuple[int, int], size: int, rows: int) -> None:
        """Each side is an address, and the bytes from one row to the next."""
        for row in range(rows):
            ctypes.memmove(destination[0] + row * destination[1], source[0] + row * source[1], size)

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def zeros(self, shape: Shape) -> NDArray[np.float32]:
        """They take memory only where they are written. numpy's own would take it 2 MB at a time."""
        try:
            memory = mmap.mmap(-1, 4 * prod(shape), flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except (OSError, OverflowError) as error:
            raise TwostrokeError(
                "there is no memory left for the KV cache. Lower max_batch, max_length or cache_bytes."
            ) from error
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return np.frombuffer(memory, np.float32).reshape(shape)

    def address(self, tensor: Any, row: int) -> int:
        return int(tensor[row].ctypes.data)

    def copy(self, destination: Any, destination_row: int, source: Any, source_row: int, tokens: int) -> None:
        destination[destination_row, :, :tokens] = source[source_row, :, :tokens]

    def free(self, tensor: Any) -> None:
        """numpy does it."""

    def synchronize(self) -> None:
        """Host copies are done when they return."""

    def close(self) -> None:
        self._allocated.clear()


class DeviceTensor(NamedTuple):
    address: int
    shape: Shape


class DeviceMemory:
    item_size = 2  # of the KV cache

    def __init__(self, gpu: Gpu) -> None:
        self.place = ("cuda", gpu.index)
        self._device = Device(gpu)
        self.active = self._device.active
        self.allocate = self._device.allocate
        self.copy_rows = self._device.copy_rows
        self.synchronize = self._device.synchronize
        self.close = self._device.close

    def onnx_type(self, tensor: StateTensor) -> int:
        return _ONNX_TYPES[tensor.dtype]

    def entry_bytes(self, tensor: StateTensor) -> int:
        return tensor.entry_bytes

    def zeros(self, shape: Shape) -> DeviceTensor:
        return DeviceTensor(self._device.allocate(self.item_size * prod(shape)), shape)

    def address(self, tensor: Any, row: int) -> int:
        return int(tensor.address + row * self.item_size * prod(tensor.shape[1:]))

    def copy(self, destination: Any, destination_row: int, source: Any, source_row: int, tokens: int) -> None:
        _, heads, _, head_size = source.shape
        token_bytes = self.item_size * head_size
        if tokens:
            to = self.address(destination, destination_row), destination.shape[2] * token_bytes
            of = self.address(source, source_row), source.shape[2] * token_bytes
            self._device.copy_rows(to, of, tokens * token_bytes, heads)

    def free(self, tensor: Any) -> None:
        self._device.free(tensor.address)


Memory = HostMemory | DeviceMemory
