"""Adds nodes to a graph in the notation of calls: `ops.Gather(table, rows, axis=0)`."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np
import onnx_ir as ir

from twostroke.bundle.manifest import TensorSpec


class Ops:
    """Numbers, lists and arrays among the inputs become constants. Sort the graph when done."""

    def __init__(self, graph: ir.Graph, like: ir.Node | None = None) -> None:
        self._graph = graph
        self._metadata = like.metadata_props if like else {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def node(
        self, op_type: str, inputs: Any, attributes: dict[str, Any], domain: str = "", outputs: int = 1
    ) -> list[ir.Value]:
        inputs = [each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        node = ir.node(
            op_type, inputs, attributes, domain=domain, num_outputs=outputs, metadata_props=dict(self._metadata)
        )
        self._graph.append(node)
        if domain:
            self._graph.opset_imports[domain] = 1
        return list(node.outputs)

    def constant(self, value: Any) -> ir.Value:
        return self.node("Constant", [], {"value": ir.tensor(np.asarray(value))})[0]


def replace(node: ir.Node, value: ir.Value) -> None:
    """Removes the node. Whatever read its output reads `value`."""
    old = node.outputs[0]
    if old.is_graph_output():
        value.name = old.name
    if value.shape is None:
        copy_type(value, old)
    old.replace_all_uses_with(value, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def copy_type(value: ir.Value, like: ir.Value) -> None:
    """The dtype and the shape."""
    value.type = like.type
    value.shape = like.shape


def inputs_of(node: ir.Node, count: int) -> list[ir.Value | None]:
    """With None for each optional last one that it lacks."""
    return [*node.inputs, *[None] * (count - len(node.inputs))]


def tensor_value(name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))


def dims(value: ir.Value | None) -> list[Any]:
    assert value is not None
    assert value.shape is not None, f"{value.name} has no shape"
    return list(value.shape)


def nodes_of(graph: ir.Graph, op_type: str, domain: str = "") -> list[ir.Node]:
    return [node for node in graph if node.op_type == op_type and node.domain == domain]


def describe(values: Iterable[ir.Value]) -> dict[str, TensorSpec]:
    specs = {}
    for value in values:
        dtype = value.dtype and value.dtype.numpy().name
        shape = [size if isinstance(size, int) else str(size) for size in value.shape or ()]
        specs[value.name or ""] = msgspec.convert({"dtype": dtype, "shape": shape}, TensorSpec)
    return specs
