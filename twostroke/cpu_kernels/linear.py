"""One node for a product with a stored matrix, the norm before it, and the elementwise nodes around it."""

from typing import Any

import onnx_ir as ir

from twostroke.cpu_kernels.formula import MOST_NODES, Formula, following, is_elementwise, is_uniform
from twostroke.cpu_kernels.nodes import FLOAT_TYPES, QUANTIZED_FORMS, constant, only_reader, stored, substitute
from twostroke.cpu_kernels.norm import NORMS


def fuse_linear(product: ir.Node) -> None:
    matrix = _matrix(product)
    rows = product.inputs[0] if matrix else None
    if matrix is None or rows is None or matrix["depth"] % 16:
        return
    columns = matrix["columns"]
    bias = product.inputs[2] if product.op_type == "Gemm" and len(product.inputs) > 2 else None
    if bias is not None and not _is_bias(bias, columns):
        return

    leading, rows = _leading(rows, matrix["depth"])
    inputs = [rows]
    norm = leading[0] if leading and leading[0].op_type in NORMS else None
    before = _formula_before(leading, norm, inputs)

    middle = [product]
    add = only_reader(product.outputs[0], "Add")
    if bias is None and add and _is_bias(add.inputs[1], columns):
        bias = add.inputs[1]
        middle.append(add)
    split = only_reader(middle[-1].outputs[0], "Split")
    gate = following(split, columns // 2) if split and _halves(split, columns) else []
    if split and gate:
        middle.append(split)
    trailing = gate or following(middle[-1], columns)
    after = Formula(middle[-1].outputs, inputs, trailing)

    attributes = matrix | {
        "norm": NORMS[norm.op_type] if norm else 0,
        "epsilon": norm.attributes.get_float("epsilon", 1e-5) if norm else 0.0,
        "before": ir.AttrInt64s("before", before.steps),
        "bias": 0 if bias is None else len(inputs),
        "gated": int(bool(gate)),
        "after": ir.AttrInt64s("after", after.steps),
    }
    old = [*leading, *middle, *trailing]
    substitute(old, "Linear", [*inputs, *filter(None, [bias])], attributes, old[-1].outputs)


def _formula_before(leading: list[ir.Node], norm: ir.Node | None, inputs: list[ir.Value]) -> Formula:
    """The kernel normalizes by itself, so the norm's scale and bias are the first steps."""
    if norm is None:
        return Formula([inputs[0]], inputs, leading)
    (normalized,) = norm.outputs
    formula = Formula([normalized], inputs)
    for operation, vector in zip(("Mul", "Add"), filter(None, norm.inputs[1:]), strict=False):
        formula.apply(operation, normalized, vector, normalized)
    for node in leading[1:]:
        formula.add(node)
    return formula


def _matrix(node: ir.Node) -> dict[str, Any] | None:
    """Where the kernel finds the product's weights, and their form. None if it cannot take them."""
    settings = node.attributes
    if node.op_type == "MatMulNBits" and len(node.inputs) == 3 and settings.get_int("accuracy_level") == 4:
        levels, scales = map(stored, node.inputs[1:])
        depth, columns, bits, block = (settings[name].as_int() for name in ("K", "N", "bits", "block_size"))
        if levels is None or scales is None or (bits, block) not in QUANTIZED_FORMS or depth % block:
            return None
        where = {"offset": levels.offset or 0, "scales_offset": scales.offset or 0, "type": int(scales.dtype)}
        return where | {"depth": depth, "columns": columns, "bits": bits, "block": block}
    if node.op_type not in ("MatMul", "Gemm") or node.domain:
        return None
    tensor = stored(node.inputs[1])
    by_column = settings.get_int("transB", 0)
    plain = settings.get_float("alpha", 1.0) == settings.get_float("beta", 1.0) == 1 and not settings.get_int("transA")
    if tensor is None or len(tensor.shape) != 2 or tensor.dtype not in FLOAT_TYPES or not plain:
        return None
    depth, columns = tensor.shape.numpy()
    if by_column:
        depth, columns = columns, depth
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
        if node.op_type in NORMS and node.attributes.get_int("axis", -1) == -1:
            return [node, *taken], source
        if not is_elementwise(node):
            break
        taken.insert(0, node)
        rows = source
    return taken, rows


def _is_bias(value: ir.Value | None, width: int) -> bool:
    tensor = constant(value)
    return tensor is not None and tuple(tensor.shape) == (width,)


def _halves(split: ir.Node, width: int) -> bool:
    shapes = [tuple(value.shape or ())[-1:] for value in split.outputs]
    return shapes == [(width // 2,)] * 2 and width % 32 == 0
