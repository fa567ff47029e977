"""Keeps exact the small projections that set a recurrent layer's decay and its rate of learning.

An error in a decay is multiplied into the state at every token, and these projections are a tiny share of the bytes.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from twostroke.exporter.ops import Ops, copy_type, dims, nodes_of
from twostroke.exporter.products import Product, add_product, nearest, product_behind
from twostroke.exporter.recurrent import OPAQUE_SCAN

_FIRST_GATE = 3  # of a scan's inputs, after the query, the key and the value
_NARROW = 8  # a small matrix has one side at least this many times the other


@dataclass(frozen=True)
class _Columns:
    """A tensor that is some of a product's outputs, perhaps times constants."""

    value: ir.Value
    product: Product
    start: int
    factors: list[tuple[ir.Value, int]]  # each a vector, and where in it the columns start


def set_gates_apart(graph: ir.Graph) -> set[ir.Value]:
    """Returns their matrices. A gate that is some columns of a larger product gets a product of its own."""
    gates = [gate for scan in nodes_of(graph, OPAQUE_SCAN, "twostroke") for gate in scan.inputs[_FIRST_GATE:]]
    matrices = set()
    for columns in list(nearest(gates, _as_columns)):
        product = columns.product
        width, all_outputs = dims(product.matrix)
        outputs = dims(columns.value)[-1]
        if product.by_output or _NARROW * min(width, outputs) > max(width, outputs):
            continue
        matrices.add(product.matrix if outputs == all_outputs else _compute_apart(graph, columns))
    return matrices


def _as_columns(value: ir.Value) -> _Columns | None:
    start = 0
    factors = []
    source = value
    product = product_behind(source)
    while product is None:
        node = source.producer()
        given = node.inputs[0] if node is not None and node.inputs else None
        if node is None or given is None or not given.shape or not source.shape:
            return None
        keeps_columns = dims(given)[-1] == dims(source)[-1]
        factor = node.inputs[1] if node.op_type == "Mul" else None
        if node.op_type == "Split" and node.attributes.get_int("axis") in (-1, len(given.shape) - 1):
            start += sum(dims(each)[-1] for each in node.outputs[: source.index()])
        elif factor and keeps_columns and _is_row(factor, source):
            factors.append((factor, start))
        elif node.op_type not in ("Reshape", "Squeeze", "Unsqueeze") or not keeps_columns:
            return None
        source = given
        product = product_behind(source)
    has_its_rows = source is value or (source.shape and dims(source)[:-1] == dims(value)[:-1])
    return _Columns(value, product, start, factors) if has_its_rows else None


def _is_row(factor: ir.Value, scaled: ir.Value) -> bool:
    """Whether it is stored, with one number for each column."""
    return factor.is_initializer() and dims(factor)[-1:] == [np.prod(dims(factor))] == dims(scaled)[-1:]


def _compute_apart(graph: ir.Graph, columns: _Columns) -> ir.Value:
    """Returns the new matrix. The larger product keeps those columns, though nothing reads them any more."""
    part = columns.value
    product = columns.product

    def cut(weight: ir.Value, start: int, shape: list[int]) -> ir.Value:
        assert weight.dtype is not None
        assert weight.const_value is not None
        stop = start + dims(part)[-1]
        name = f"{weight.name}.columns_{start}_to_{stop}"
        if name not in graph.initializers:  # layers may share a factor
            array = weight.const_value.numpy()[..., start:stop].astype(weight.dtype.numpy()).reshape(shape)
            graph.register_initializer(ir.val(name, const_value=ir.Tensor(array, name=name)))
        return graph.initializers[name]

    ops = Ops(graph)
    matrix = cut(product.matrix, columns.start, [dims(product.matrix)[0], -1])
    bias = None if product.bias is None else cut(product.bias, columns.start, [-1])
    exact = add_product(ops, product.rows, matrix, bias)
    for factor, start in columns.factors:
        exact = ops.Mul(exact, cut(factor, start, [-1]))
    copy_type(exact, part)
    part.replace_all_uses_with(exact)
    return matrix
