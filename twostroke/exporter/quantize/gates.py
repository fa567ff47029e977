"""Keeps exact the small projections that set a recurrent layer's decay and its rate of learning.

An error in a decay is multiplied into the state at every token, and these projections are a tiny share of the bytes.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from twostroke.exporter.ops import Ops, dims, nodes_of
from twostroke.exporter.products import Product, add_product
from twostroke.exporter.recurrent import OPAQUE_SCAN
from twostroke.exporter.weights import reader

_FIRST_GATE = 3  # of a scan's inputs, after the query, the key and the value
_NARROW = 8  # a small matrix has one side at least this many times the other


def set_gates_apart(graph: ir.Graph) -> set[ir.Value]:
    """Returns their matrices. A gate that is some columns of a larger product gets a product of its own."""
    gates = [gate for scan in nodes_of(graph, OPAQUE_SCAN, "twostroke") for gate in scan.inputs[_FIRST_GATE:]]
    matrices = set()
    for value, product in list(_nearest_products(gates)):
        width = dims(product.matrix)[0]
        outputs = dims(value)[-1]
        if product.by_output or _NARROW * min(width, outputs) > max(width, outputs):
            continue
        matrices.add(product.matrix if value is product.output else _compute_apart(graph, value, product))
    return matrices


def _nearest_products(values: list[ir.Value | None]) -> Iterator[tuple[ir.Value, Product]]:
    """Each output of a product, or part of one, that reaches those values through plain operators alone."""
    waiting = list(values)
    seen = set()
    while waiting:
        value = waiting.pop()
        node = value.producer() if value is not None else None
        if value is None or node is None or value in seen:
            continue
        seen.add(value)
        product = Product.of(node) or _product_behind_split(node)
        if product:
            yield value, product
        elif not node.domain and node.op_type != "Shape":
            waiting.extend(node.inputs)


def _product_behind_split(node: ir.Node) -> Product | None:
    if node.op_type != "Split":
        return None
    product = Product.of(node.predecessors()[0]) if node.predecessors() else None
    if product is None or product.output is not node.inputs[0] or product.output.shape is None:
        return None
    return product if node.attributes.get_int("axis") in (-1, len(product.output.shape) - 1) else None


def _compute_apart(graph: ir.Graph, part: ir.Value, product: Product) -> ir.Value:
    """Returns the new matrix. The larger product keeps those columns, though nothing reads them any more."""
    split = part.producer()
    assert split is not None
    start = sum(dims(each)[-1] for each in split.outputs[: part.index()])
    stop = start + dims(part)[-1]

    def columns(weight: ir.Value) -> ir.Value:
        name = f"{weight.name}.columns_{start}_to_{stop}"
        value = ir.val(name, const_value=ir.Tensor(np.array(reader(weight)()[..., start:stop]), name=name))
        graph.register_initializer(value)
        return value

    matrix = columns(product.matrix)
    bias = None if product.bias is None else columns(product.bias)
    exact = add_product(Ops(graph), product.rows, matrix, bias)
    exact.type = part.type
    exact.shape = part.shape
    part.replace_all_uses_with(exact)
    return matrix
