"""Keeps arrays on disk until they are needed, so that quantizing holds only the ones that it is working on."""

import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray


class Scratch:
    """A file with no name, which goes with its last array or with the process.

    It lies in the bundle's folder, since the system's temporary one is often memory. It is read and not mapped, since
    mapped pages would stay resident.
    """

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def put(self, array: NDArray[Any]) -> "Stored":
        stored = Stored(self, self._size, array.shape, array.dtype)
        self._file.seek(self._size)
        self._size += self._file.write(_bytes_of(np.ascontiguousarray(array)))
        return stored

    def read_into(self, array: NDArray[Any], offset: int) -> None:
        self._file.seek(offset)
        count = self._file.readinto(_bytes_of(array))
        assert count == array.nbytes


@dataclass(frozen=True)
class Stored:
    scratch: Scratch
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    def read(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        self.scratch.read_into(array, self.offset)
        return array

    def initializer(self, name: str) -> ir.Value:
        """One that is read only as the weights file is written."""
        dtype = ir.DataType.from_numpy(self.dtype)
        tensor = ir.LazyTensor(lambda: ir.Tensor(self.read()), dtype, ir.Shape(self.shape), name=name)
        return ir.val(name, const_value=tensor)


@dataclass(frozen=True)
class StoredRows:
    """An array that was stored in pieces along its first axis."""

    pieces: list[Stored]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, step = rows.indices(len(self))
        assert step == 1
        array = np.empty((stop - start, *self.pieces[0].shape[1:]), self.pieces[0].dtype)
        first = 0  # the piece's first row
        for piece in self.pieces:
            low = max(start, first)
            high = min(stop, first + len(piece))
            if low < high:
                offset = piece.offset + (low - first) * array[0].nbytes
                piece.scratch.read_into(array[low - start : high - start], offset)
            first += len(piece)
        return array


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """torch's own conversions do not know numpy's bfloat16."""
    is_bf16 = tensor.dtype == torch.bfloat16
    array: NDArray[Any] = (tensor.view(torch.int16) if is_bf16 else tensor).cpu().numpy()
    return array.view(ml_dtypes.bfloat16) if is_bf16 else array


def to_torch(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def read_weight(tensor: ir.TensorProtocol) -> torch.Tensor:
    """A copy in its stored dtype, which leaves none of the weights file mapped."""
    array = np.array(tensor.numpy())
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return to_torch(array)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
