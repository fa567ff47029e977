"""One node for a product with a stored matrix, the norm before it, and the elementwise nodes around it."""

from typing import Any

import onnx_ir as ir

from twostroke.cpu_kernels.formula import (
    MOST_NODES,
    Formula,
    following,
    is_elementwise,
    is_uniform,
)
from twostroke.cpu_kernels.nodes import constant, only_reader, stored, substitute

_NORMS = {"RMSNormalization": 1, "LayerNormalization": 2}
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def fuse_linear(product: ir.Node) -> None:
    matrix, rows = _matrix(product), next(iter(product.inputs), None)
    if matrix is None or rows is None or matrix["depth"] % 16:
        return
    columns, bias = matrix["columns"], product.inputs[2] if product.op_type == "Gemm" and product.inputs[2:] else None
    if bias is not None and not _is_vector(bias, columns):
        return

    leading, rows = _leading(rows, matrix["depth"])
    inputs, norm = [rows], next((node for node in leading if node.op_type in _NORMS), None)
    before = Formula([norm.outputs[0] if norm else rows], inputs)
    for node in leading:
        if node is not norm:
            before.add(node)
            continue
        for operation, vector in zip(("Mul", "Add"), filter(None, node.inputs[1:]), strict=False):
            before.apply(operation, node.outputs[0], vector, node.outputs[0])

    middle = [product]
    add = only_reader(product.outputs[0], "Add")
    if bias is None and add and _is_vector(add.inputs[1], columns):
        bias, middle = add.inputs[1], [product, add]
    split = only_reader(middle[-1].outputs[0], "Split")
    gate = following(split, columns // 2) if split and _halves(split, columns) else []
    middle += [split] if split and gate else []
    trailing = gate or following(middle[-1], columns)
    after = Formula(middle[-1].outputs, inputs)
    for node in trailing:
        after.add(node)

    attributes = matrix | {
        "norm": _NORMS[norm.op_type] if norm else 0,
        "epsilon": norm.attributes.get_float("epsilon", 1e-5) if norm else 0.0,
        "before": ir.AttrInt64s("before", before.steps),
        "bias": 0 if bias is None else len(inputs),
        "gated": int(bool(gate)),
        "after": ir.AttrInt64s("after", after.steps),
    }
    old = [*leading, *middle, *trailing]
    substitute(old, "Linear", [*inputs, *filter(None, [bias])], attributes, old[-1].outputs)


def _matrix(node: ir.Node) -> dict[str, Any] | None:
    """Where the kernel finds the product's weights, and their form. None if it cannot take them."""
    settings = node.attributes
    if node.op_type == "MatMulNBits" and len(node.inputs) == 3 and settings.get_int("accuracy_level") == 4:
        levels, scales = map(stored, node.inputs[1:])
        depth, columns, bits, block = (settings[name].as_int() for name in ("K", "N", "bits", "block_size"))
        if levels is None or scales is None or bits not in (4, 8) or block not in (32, 64) or depth % block:
            return None
        where = {"offset": levels.offset or 0, "scales_offset": scales.offset or 0, "type": int(scales.dtype)}
        return where | {"depth": depth, "columns": columns, "bits": bits, "block": block}
    if node.op_type not in ("MatMul", "Gemm") or node.domain:
        return None
    tensor, by_column = stored(node.inputs[1]), settings.get_int("transB", 0)
    plain = settings.get_float("alpha", 1.0) == settings.get_float("beta", 1.0) == 1 and not settings.get_int("transA")
    if tensor is None or len(tensor.shape) != 2 or tensor.dtype not in _FLOATS or not plain:
        return None
    depth, columns = tensor.shape.numpy()[:: -1 if by_column else 1]
    where = {"offset": tensor.offset or 0, "type": int(tensor.dtype), "by_column": by_column}
    return where | {"depth": depth, "columns": columns, "block": 0}


def _leading(rows: ir.Value, width: int) -> tuple[list[ir.Node], ir.Value]:
    """The norm and the nodes with constants that only this product reads, in order, and their first input."""
    taken: list[ir.Node] = []
    while (node := rows.producer()) and len(rows.uses()) == 1 and not rows.is_graph_output():
        source, *others = node.inputs or [None]
        if source is None or node.domain or len(node.outputs) != 1 or len(taken) == MOST_NODES:
            break
        if not all(is_uniform(each, width) for each in others):
            break
        if source.shape is not None and tuple(source.shape)[-1:] != (width,):  # a constant would give it its width
            break
        if node.op_type in _NORMS and node.attributes.get_int("axis", -1) == -1:
            return [node, *taken], source
        if not is_elementwise(node):
            break
        taken, rows = [node, *taken], source
    return taken, rows


def _is_vector(value: ir.Value | None, width: int) -> bool:
    tensor = constant(value)
    return tensor is not None and tuple(tensor.shape) == (width,)


def _halves(split: ir.Node, width: int) -> bool:
    shapes = [tuple(value.shape or ())[-1:] for value in split.outputs]
    return shapes == [(width // 2,)] * 2 and width % 32 == 0
