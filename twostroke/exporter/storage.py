"""Which of an fp32 graph's weights are stored in 16 bits: the matrices that fit there exactly.

Until a graph is saved, such an initializer is fp32 to every pass, and only its tensor has the narrower dtype.
"""

import numpy as np
import onnx_ir as ir

from twostroke.bundle.nodes import NARROW_TYPES
from twostroke.exporter.experts import OPAQUE_EXPERTS
from twostroke.exporter.ops import nodes_of
from twostroke.exporter.weights import converted

_FEWEST = 1024  # numbers. A smaller weight would save less than its Cast takes.
_STRIP = 2**18  # numbers that are tried at a time. Most fp32 weights fail in the first strip.


def narrow_exact_weights(graph: ir.Graph) -> None:
    """Those that the checkpoint has in 32 bits."""
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or not _may_be_narrow(value):
            continue
        array = tensor.numpy()
        for dtype in NARROW_TYPES:
            if _fits(array, dtype):
                value.const_value = converted(tensor, dtype)
                break


def settle_storage(graph: ir.Graph, allows_narrow: bool) -> None:
    """Widens the weights that turn out to need it, once the passes have given each its last form."""
    unlike: list[ir.Value | None] = []
    for bank in nodes_of(graph, OPAQUE_EXPERTS, "twostroke"):
        matrices = bank.inputs[2:4]
        if len({each.const_value.dtype for each in matrices if each and each.const_value}) > 1:
            unlike += matrices  # a kernel reads both as one dtype
    for value in filter(_is_narrow, graph.initializers.values()):
        if not allows_narrow or value in unlike or not _may_be_narrow(value):
            assert value.const_value is not None
            value.const_value = converted(value.const_value, ir.DataType.FLOAT)


def declare_storage(graph: ir.Graph) -> None:
    """Gives each initializer its tensor's dtype. The graph needs `widen` after this."""
    for value in filter(_is_narrow, graph.initializers.values()):
        assert value.const_value is not None
        value.type = ir.TensorType(value.const_value.dtype)


def _is_narrow(value: ir.Value) -> bool:
    return (
        value.dtype == ir.DataType.FLOAT and value.const_value is not None and value.const_value.dtype in NARROW_TYPES
    )


def _may_be_narrow(value: ir.Value) -> bool:
    """`widen` puts Casts only before the nodes of the main graph."""
    tensor = value.const_value
    is_matrix = tensor is not None and len(tensor.shape) > 1 and tensor.size >= _FEWEST
    return is_matrix and not value.is_graph_output() and all(node.graph is value.graph for node in value.consumers())


def _fits(array: np.ndarray, dtype: ir.DataType) -> bool:
    rows = max(_STRIP * len(array) // array.size, 1)
    strips = (array[start : start + rows] for start in range(0, len(array), rows))
    with np.errstate(over="ignore", invalid="ignore"):
        return all(np.array_equal(strip.astype(dtype.numpy()).astype(np.float32), strip) for strip in strips)
