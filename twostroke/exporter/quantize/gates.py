"""Keeps exact the small projections that set a recurrent layer's decay and its rate of learning.

An error in a decay is multiplied into the state at every token, and these projections are a tiny share of the bytes.
"""

import numpy as np
import onnx_ir as ir

from twostroke.exporter.ops import Ops, dims, nodes_of
from twostroke.exporter.products import Product, add_product, nearest_products
from twostroke.exporter.recurrent import OPAQUE_SCAN
from twostroke.exporter.weights import reader

_FIRST_GATE = 3  # of a scan's inputs, after the query, the key and the value
_NARROW = 8  # a small matrix has one side at least this many times the other


def set_gates_apart(graph: ir.Graph) -> set[ir.Value]:
    """Returns their matrices. A gate that is some columns of a larger product gets a product of its own."""
    gates = [gate for scan in nodes_of(graph, OPAQUE_SCAN, "twostroke") for gate in scan.inputs[_FIRST_GATE:]]
    matrices = set()
    for value, product in list(nearest_products(gates)):
        width = dims(product.matrix)[0]
        outputs = dims(value)[-1]
        if product.by_output or _NARROW * min(width, outputs) > max(width, outputs):
            continue
        matrices.add(product.matrix if value is product.output else _compute_apart(graph, value, product))
    return matrices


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
