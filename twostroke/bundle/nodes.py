"""What export, the check and the CPU kernels' rewrites all ask of an ONNX graph."""

import onnx_ir as ir

NARROW_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that gives the value, if it is one of these standard operators."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types and not node.domain else None


def holds_a_graph(node: ir.Node) -> bool:
    return any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
