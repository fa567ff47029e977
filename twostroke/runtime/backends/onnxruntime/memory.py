"""Where a cache's tensors live: [rows, heads, capacity, head_size], on the host or on a GPU."""

import mmap
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import DType
from twostroke.errors import TwostrokeError
from twostroke.runtime.backends.gpu import Device, Gpu

Shape = tuple[int, ...]
_MAP_NORESERVE = 0x4000  # Python names it from 3.13
_ONNX_TYPES = {"fp32": 1, "fp16": 10, "bf16": 16}


class HostMemory:
    place = ("cpu", 0)
    onnx_type, item_size = _ONNX_TYPES["fp32"], 4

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
        """numpy does it."""


class DeviceTensor(NamedTuple):
    address: int
    shape: Shape


class DeviceMemory:
    item_size = 2

    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        self.place, self.onnx_type = ("cuda", gpu.index), _ONNX_TYPES[dtype]
        self._device = Device(gpu)
        self.active, self.synchronize, self.close = self._device.active, self._device.synchronize, self._device.close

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
