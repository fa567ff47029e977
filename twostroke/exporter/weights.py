"""Stores each weight once, in one file."""

import copy
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from twostroke.bundle import names
from twostroke.progress import SILENT, Progress

_ALIGNMENT = 64
_INLINE_BYTES = 128  # shape inference reads small constants, and cannot see into the weights file


def derive(graph: ir.Graph, name: str, like: ir.Value, shape: list[int], make: Callable[[], np.ndarray]) -> ir.Value:
    """A weight that is computed only as it is written, so that one at a time is in memory."""
    assert like.dtype is not None
    return _lazy_weight(graph, name, like, _lazy(make, like.dtype, shape))


def rearrange(
    graph: ir.Graph, name: str, parts: list[ir.Value], shape: list[int], arrange: Callable[..., np.ndarray]
) -> ir.Value:
    """A derived weight that holds the parts' numbers in another order. It is stored as they are, if they agree."""
    tensors = [part.const_value for part in parts if part.const_value is not None]
    dtype = tensors[0].dtype if len({tensor.dtype for tensor in tensors}) == 1 else ir.DataType.FLOAT

    def make() -> np.ndarray:
        return arrange(*(tensor.numpy().astype(dtype.numpy(), copy=False) for tensor in tensors))

    return _lazy_weight(graph, name, parts[0], _lazy(make, dtype, shape))


def converted(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    """The same numbers in another dtype, computed when they are read."""
    return _lazy(lambda: tensor.numpy().astype(dtype.numpy()), dtype, list(tensor.shape.numpy()))


def write_weights(graph: ir.Graph, folder: Path, merge_equal: bool = True, progress: Progress = SILENT) -> None:
    """Moves the initializers' data to the weights file."""
    large = [value for value in graph.initializers.values() if _bytes_of(value) > _INLINE_BYTES]
    written: dict[tuple[object, ...], ir.Value] = {}
    with (folder / "weights.partial").open("wb") as file:  # the tensors may be in the file that it replaces
        for value in progress.track("writing the weights", large, _bytes_of):
            _write(value, file, written if merge_equal else None)
    Path(file.name).replace(folder / names.WEIGHTS)


def _write(value: ir.Value, file: BinaryIO, written: dict[tuple[object, ...], ir.Value] | None) -> None:
    """A weight that equals one that is `written` is replaced by that one."""
    tensor = value.const_value
    assert tensor is not None
    if isinstance(tensor, ir.ExternalTensor):
        tensor = copy.copy(tensor)  # which maps its file only until this returns
    if tensor.dtype.bitwidth < 8:
        data = memoryview(tensor.tobytes())
    else:
        data = np.ascontiguousarray(tensor.numpy()).ravel().view(np.uint8).data
    if written is not None:
        key = (value.dtype, tensor.dtype, *tensor.shape, hashlib.sha256(data).digest())
        first = written.setdefault(key, value)
        if first is not value:
            assert value.graph is not None
            value.replace_all_uses_with(first)
            del value.graph.initializers[value.name or ""]
            return
    shape = ir.Shape(tensor.shape.numpy())
    value.const_value = ir.ExternalTensor(
        names.WEIGHTS, file.tell(), len(data), tensor.dtype, shape=shape, name=value.name or ""
    )
    file.write(data)
    file.write(bytes(-len(data) % _ALIGNMENT))


def _bytes_of(weight: ir.Value) -> int:
    assert weight.const_value is not None
    return weight.const_value.nbytes


def _lazy(make: Callable[[], np.ndarray], dtype: ir.DataType, shape: list[int]) -> ir.TensorProtocol:
    return ir.LazyTensor(lambda: ir.Tensor(make()), dtype, ir.Shape(shape))


def _lazy_weight(graph: ir.Graph, name: str, like: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
    tensor.name = name
    value = ir.Value(name=name, type=like.type, shape=ir.Shape(tensor.shape.numpy()), const_value=tensor)
    graph.register_initializer(value)
    return value
