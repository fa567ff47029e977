"""Keeps a model's own attention masks from overflowing.

Models hide a key with minus infinity, or with the dtype's lowest value, which overflows when a negative score or a
second mask is added. A padding token that then sees no key gives NaN, and the next layer spreads it to the real ones.
"""

import numpy as np
import onnx_ir as ir

from twostroke.bundle.manifest import DType
from twostroke.exporter.lowering.cache_io import ONNX_TYPES
from twostroke.exporter.ops import Ops

_PRODUCTS = {"MatMul", "Gemm", "Einsum"}


def mask_value(dtype: DType) -> float:
    """Far below any score, with room to add two more masks and the score."""
    return float(ONNX_TYPES[dtype].min) / 4


def keep_finite(graph: ir.Graph, dtype: DType) -> None:
    """Raises to `mask_value` each lower number that reaches a softmax, but for those that go through a product."""
    floor = mask_value(dtype)
    reaching: set[ir.Node] = set()
    for node in reversed(list(graph)):
        if node.op_type in _PRODUCTS or not (node.op_type == "Softmax" or node in reaching):
            continue
        reaching.update(node.predecessors())
        for index, value in enumerate(node.inputs):
            tensor = None if value is None else ir.convenience.get_const_tensor(value)
            if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
                continue
            number = tensor.numpy()
            if float(number.item()) < floor:
                node.replace_input_with(index, Ops(graph, node).constant(np.full_like(number, floor)))
    graph.sort()
