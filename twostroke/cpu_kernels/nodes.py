"""What the rewrites ask of a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.nodes import producer
from twostroke.cpu_kernels import DOMAIN

# What src/weights.h can pack.
FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
QUANTIZED_FORMS = {(8, 32), (8, 64), (4, 32), (4, 64)}  # bits, and the length of a block


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    if len(value.uses()) != 1 or value.is_graph_output():
        return None
    (node,) = value.consumers()
    return node if node.op_type in op_types and not node.domain else None


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """As it is stored: a 16-bit one is behind a Cast."""
    if (cast := producer(value, "Cast")) and cast.attributes.get_int("to") == ir.DataType.FLOAT:
        value = cast.inputs[0]
    return ir.convenience.get_const_tensor(value) if value is not None and not value.is_graph_input() else None


def stored(value: ir.Value | None) -> ir.ExternalTensor | None:
    """A constant that is in the weights file."""
    tensor = constant(value)
    return tensor if isinstance(tensor, ir.ExternalTensor) and tensor.location == names.WEIGHTS else None


def index_input(graph: ir.Graph, name: str, *shape: str) -> ir.Value:
    """The graph's int32 input of that name, which the first node to ask for it adds."""
    for value in graph.inputs:
        if value.name == name:
            return value
    added = ir.val(name, ir.DataType.INT32, shape)
    graph.inputs.append(added)
    return added


def successor(value: ir.Value) -> ir.Value:
    """An output for the node that takes the place of this one's producer."""
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def substitute(
    old: Sequence[ir.Node],
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Any],
    outputs: Sequence[ir.Value],
) -> None:
    """A new node gives the outputs, from the place of the last of the old nodes, which go."""
    graph = old[-1].graph
    assert graph is not None
    fresh = [successor(each) for each in outputs]
    graph.insert_after(old[-1], ir.node(op_type, inputs, attributes, domain=DOMAIN, outputs=fresh))
    ir.convenience.replace_all_uses_with(outputs, fresh, replace_graph_outputs=True)
    graph.remove(old, safe=True)
