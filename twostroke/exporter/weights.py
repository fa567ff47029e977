"""Stores each weight once, in one file."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from twostroke.bundle import names

_ALIGNMENT = 64
_INLINE_BYTES = 128  # shape inference reads small constants, and cannot see into the weights file


def derive(graph: ir.Graph, name: str, like: ir.Value, shape: list[int], make: Callable[[], np.ndarray]) -> ir.Value:
    """A weight that is computed from others only as it is written, so that one at a time is in memory."""
    assert like.dtype is not None
    tensor = ir.LazyTensor(lambda: ir.Tensor(make()), like.dtype, ir.Shape(shape), name=name)
    value = ir.Value(name=name, type=like.type, shape=ir.Shape(shape), const_value=tensor)
    graph.register_initializer(value)
    return value


def reader(weight: ir.Value) -> Callable[[], np.ndarray]:
    assert weight.const_value is not None
    return weight.const_value.numpy


def write_weights(graph: ir.Graph, folder: Path, merge_equal: bool = True) -> None:
    """Moves the initializers' data to the weights file."""
    written: dict[tuple[object, ...], ir.Value] = {}
    with (folder / "weights.partial").open("wb") as file:  # the tensors may be in the file that it replaces
        for name, value in list(graph.initializers.items()):
            tensor = value.const_value
            assert tensor is not None
            if tensor.nbytes <= _INLINE_BYTES:
                continue
            data = (
                tensor.tobytes()
                if tensor.dtype.bitwidth < 8
                else np.ascontiguousarray(tensor.numpy()).ravel().view(np.uint8).data
            )
            key = (tensor.dtype, *tensor.shape, hashlib.sha256(data).digest()) if merge_equal else (name,)
            if (first := written.setdefault(key, value)) is not value:
                value.replace_all_uses_with(first)
                del graph.initializers[name]
                continue
            value.const_value = ir.ExternalTensor(
                names.WEIGHTS, file.tell(), len(data), tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name
            )
            file.write(data)
            file.write(bytes(-len(data) % _ALIGNMENT))
    Path(file.name).replace(folder / names.WEIGHTS)
