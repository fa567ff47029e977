"""A tied embedding reads its rows from its head's packed matrix, so that the table is in memory once."""

import onnx_ir as ir

from twostroke.cpu_kernels import DOMAIN
from twostroke.cpu_kernels.nodes import only_reader, stored, substitute

_MATRIX = ("offset", "scales_offset", "type", "by_column", "depth", "columns", "bits", "block", "gated")


def fuse_lookup(gather: ir.Node) -> None:
    """The products have been fused already."""
    if gather.op_type != "Gather" or gather.domain or gather.attributes.get_int("axis") or gather.graph is None:
        return
    table = stored(gather.inputs[0])
    if table is None:
        return
    head = next((node for node in gather.graph if _has_its_rows_as_columns(node, table)), None)
    if head is None:
        return
    old = [gather]
    if table.dtype != ir.DataType.FLOAT:
        cast = only_reader(gather.outputs[0], "Cast")
        if cast is None or cast.attributes.get_int("to") != ir.DataType.FLOAT:
            return
        old.append(cast)
    attributes = {name: head.attributes[name].as_int() for name in _MATRIX if name in head.attributes}
    substitute(old, "Lookup", [gather.inputs[1]], attributes, old[-1].outputs)


def _has_its_rows_as_columns(node: ir.Node, table: ir.ExternalTensor) -> bool:
    if (node.domain, node.op_type) != (DOMAIN, "Linear"):
        return False
    matrix = {name: node.attributes.get_int(name, 0) for name in _MATRIX}
    if matrix["offset"] != (table.offset or 0) or matrix["gated"]:
        return False
    if block := matrix["block"]:
        shape = (matrix["columns"], matrix["depth"] // block, block * matrix["bits"] // 8)
        return table.dtype == ir.DataType.UINT8 and table.shape == shape
    shape_fits = table.shape == (matrix["columns"], matrix["depth"])
    return bool(matrix["by_column"]) and table.dtype == matrix["type"] and shape_fits
