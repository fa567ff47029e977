"""Small queries and nodes that the rewrites of an ONNX graph share: export's, the check's and the CPU kernels'."""

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

NARROW_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that gives the value, if it is one of these standard operators."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types and not node.domain else None


def holds_a_graph(node: ir.Node) -> bool:
    return any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())


def add_int64(tape: Tape, value: int | list[int]) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(value, np.int64))})


def add_cast_to_fp32(tape: Tape, value: ir.Value) -> ir.Value:
    return tape.op("Cast", [value], {"to": ir.DataType.FLOAT})
