"""The inputs and outputs that attention adds to a graph, in either cache layout."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from twostroke.bundle import names
from twostroke.exporter.attention import OPAQUE_ATTENTION
from twostroke.exporter.ops import nodes_of, tensor_value


def attention_nodes(graph: ir.Graph) -> list[tuple[ir.Node, int]]:
    return [(node, node.attributes["layer"].as_int()) for node in nodes_of(graph, OPAQUE_ATTENTION, "twostroke")]


def add_index_input(graph: ir.Graph, name: str, *shape: str) -> ir.Value:
    value = tensor_value(name, ir.DataType.INT32, *shape)
    graph.inputs.append(value)
    return value


@contextmanager
def add_cache(
    graph: ir.Graph, node: ir.Node, layer: int, *shape: int | str
) -> Iterator[tuple[list[ir.Value], list[ir.Value]]]:
    """Yields a layer's past keys and values, and a list for the block to put the present ones in."""
    dtype = node.outputs[0].dtype
    assert dtype is not None
    past = [tensor_value(name, dtype, *shape) for name in names.past(layer)]
    present: list[ir.Value] = []
    graph.inputs.extend(past)
    yield past, present
    for value, name, like in zip(present, names.present(layer), past, strict=True):
        value.name, value.type, value.shape = name, ir.TensorType(dtype), like.shape
        graph.outputs.append(value)
