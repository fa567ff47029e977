"""Gives each matrix product its weight in the layout that it reads, and makes few, large products."""

import json
from collections import defaultdict
from functools import partial

import numpy as np
import onnx_ir as ir

from twostroke.exporter.experts import OPAQUE_EXPERTS
from twostroke.exporter.ops import Ops, copy_type, dims, nodes_of, replace
from twostroke.exporter.passes.rows import SWAP_LAST_AXES, swap_last_axes, with_tokens_first
from twostroke.exporter.products import Product, add_product, nearest, product_behind, products_of
from twostroke.exporter.weights import derive, rearrange

_STRIP = 64  # rows that stay in the CPU's cache as they are transposed


def absorb_transposes(graph: ir.Graph) -> None:
    """No graph transposes a weight at run time, which a runtime would fold into a second copy."""
    _put_weights_on_the_right(graph)
    for node in nodes_of(graph, "Transpose"):
        weight = node.inputs[0]
        if weight is None or not weight.is_initializer() or len(dims(weight)) != 2:
            continue
        if list(node.attributes.get_ints("perm", [1, 0])) != [1, 0]:
            continue
        if len(weight.uses()) == 1:
            replace(node, rearrange(graph, f"{weight.name}.T", [weight], dims(weight)[::-1], _transposed))
            continue
        for product, index in list(node.outputs[0].uses()):  # a tied head, which shares the embedding's rows
            if product.op_type == "MatMul" and index == 1:
                _read_by_output(graph, product, weight)


def fuse_biases(graph: ir.Graph) -> None:
    for product in products_of(graph):
        output = product.output
        if product.bias is not None or product.by_output or not _is_own(product.matrix):
            continue
        if len(output.uses()) != 1 or output.shape is None or len(output.shape) != 2:
            continue
        ((add, index),) = output.uses()
        if add.op_type != "Add":
            continue
        bias = add.inputs[1 - index]
        if _is_own_bias(bias, product.matrix):
            replace(add, add_product(Ops(graph, product.node), product.rows, product.matrix, bias))
            graph.remove(product.node, safe=True)


def merge_projections(graph: ir.Graph) -> None:
    """Products of the same rows, such as Q, K and V, become one product and a Split.

    A router stays apart from a shared expert, since quantization keeps the one exact and rounds the other.
    """
    routes = [bank.inputs[1] for bank in nodes_of(graph, OPAQUE_EXPERTS, "twostroke")]
    routers = set(nearest(routes, product_behind))
    siblings: dict[ir.Value, list[Product]] = defaultdict(list)
    for product in products_of(graph):
        bias_can_join = product.bias is None or _is_own_bias(product.bias, product.matrix)
        if _is_own(product.matrix) and not product.by_output and bias_can_join and product not in routers:
            siblings[product.rows].append(product)
    for products in siblings.values():
        if len(products) > 1:
            _merge(graph, products)


def _read_by_output(graph: ir.Graph, product: ir.Node, weight: ir.Value) -> None:
    """Replaces a MatMul by the transpose of an [outputs, width] weight with a Gemm that reads the weight itself."""
    ops = Ops(graph, product)
    outputs, width = dims(weight)
    rows = ops.Reshape(product.inputs[0], [-1, width])
    result = ops.Gemm(rows, weight, transB=1)
    counts = [size for size in (product.outputs[0].shape or ())[:-1] if size != 1]
    if len(counts) == 1:
        for value, columns in (rows, width), (result, outputs):  # so that both reshapes can be collapsed
            value.type = weight.type
            value.shape = ir.Shape([*counts, columns])
    shape = ops.Concat(ops.Shape(product.inputs[0], end=-1), [outputs], axis=0)
    replace(product, ops.Reshape(result, shape))


def _put_weights_on_the_right(graph: ir.Graph) -> None:
    """`weight @ rows.T` is `(rows @ weight.T).T`, which is a product like any other."""
    for node in nodes_of(graph, "MatMul"):
        weight = node.inputs[0]
        rows = with_tokens_first(node.inputs[1])
        if rows is None or not _is_own(weight) or len(dims(weight)) != 2 or node.outputs[0].shape is None:
            continue
        ops = Ops(graph, node)
        product = ops.MatMul(rows, ops.Transpose(weight, perm=[1, 0]))
        copy_type(product, node.outputs[0])
        swap_last_axes(product)
        replace(node, ops.Transpose(product, perm=SWAP_LAST_AXES))
    graph.sort()


def _merge(graph: ir.Graph, products: list[Product]) -> None:
    first = products[0]
    ops = Ops(graph, first.node)
    matrix = _joined(graph, [each.matrix for each in products])
    bias = None
    if any(each.bias is not None for each in products):
        bias = _joined(graph, [each.bias or _zero_bias(graph, each.matrix) for each in products])
    merged = add_product(ops, first.rows, matrix, bias)
    widths = [dims(each.matrix)[1] for each in products]
    if first.output.shape is not None:
        merged.type = first.output.type
        merged.shape = ir.Shape([*first.output.shape[:-1], sum(widths)])
    parts = ops.node("Split", [merged, widths], {"axis": -1}, outputs=len(products))
    node = merged.producer()
    assert node is not None
    # So that parity can tell which module gave which columns.
    owners = [each.node.metadata_props.get("module", "") for each in products]
    node.metadata_props["columns"] = json.dumps(list(zip(owners, widths, strict=True)))
    for product, part in zip(products, parts, strict=True):
        replace(product.node, part)


def _is_own(weight: ir.Value | None) -> bool:
    return weight is not None and weight.is_initializer() and len(weight.uses()) == 1


def _is_own_bias(bias: ir.Value | None, matrix: ir.Value) -> bool:
    return _is_own(bias) and dims(bias) == dims(matrix)[1:]


def _zero_bias(graph: ir.Graph, matrix: ir.Value) -> ir.Value:
    assert matrix.dtype is not None
    shape = dims(matrix)[1:]
    return derive(graph, f"{matrix.name}.bias", matrix, shape, partial(np.zeros, shape, matrix.dtype.numpy()))


def _joined(graph: ir.Graph, parts: list[ir.Value]) -> ir.Value:
    shape = [*dims(parts[0])[:-1], sum(dims(part)[-1] for part in parts)]
    return rearrange(graph, f"{parts[0].name}.merged", parts, shape, lambda *arrays: np.hstack(arrays))


def _transposed(matrix: np.ndarray) -> np.ndarray:
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), _STRIP):
        result[:, start : start + _STRIP] = matrix[start : start + _STRIP].T
    return result
