"""A product with a stored matrix is one opaque node, from the first passes until the last lowering.

It takes rows [..., inputs], the matrix, and perhaps a bias, and gives [..., outputs]. Its one attribute, `by_output`,
says that the matrix is stored as [outputs, inputs], as a tied head's is.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from twostroke.exporter.ops import Ops, dims, nodes_of

OPAQUE_PRODUCT = "Product"

Found = TypeVar("Found")


@dataclass(frozen=True)
class Product:
    node: ir.Node
    rows: ir.Value
    matrix: ir.Value
    bias: ir.Value | None
    by_output: bool

    @classmethod
    def of(cls, node: ir.Node) -> "Product | None":
        if (node.domain, node.op_type) != ("twostroke", OPAQUE_PRODUCT):
            return None
        rows, matrix = node.inputs[:2]
        assert rows is not None
        assert matrix is not None
        bias = node.inputs[2] if len(node.inputs) == 3 else None
        return cls(node, rows, matrix, bias, bool(node.attributes["by_output"].as_int()))

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]


def products_of(graph: ir.Graph) -> list[Product]:
    return [product for product in map(Product.of, graph) if product]


def nearest(values: Iterable[ir.Value | None], find: Callable[[ir.Value], Found | None]) -> Iterator[Found]:
    """What `find` makes of the first tensors that it knows, going back from those values through plain operators."""
    waiting = list(values)
    seen = set()
    while waiting:
        value = waiting.pop()
        node = value.producer() if value is not None else None
        if value is None or node is None or value in seen:
            continue
        seen.add(value)
        found = find(value)
        if found is not None:
            yield found
        elif not node.domain and node.op_type != "Shape":
            waiting.extend(node.inputs)


def product_behind(value: ir.Value) -> Product | None:
    node = value.producer()
    return None if node is None else Product.of(node)


def add_product(ops: Ops, rows: ir.Value, matrix: ir.Value, bias: ir.Value | None) -> ir.Value:
    """With a matrix of [inputs, outputs]."""
    inputs = [rows, matrix] if bias is None else [rows, matrix, bias]
    return ops.node(OPAQUE_PRODUCT, inputs, {"by_output": 0}, "twostroke")[0]


def make_opaque(graph: ir.Graph) -> None:
    """Any other MatMul or Gemm stays as it is, and so is neither merged nor quantized."""
    for node in (*nodes_of(graph, "MatMul"), *nodes_of(graph, "Gemm")):
        matrix = node.inputs[1]
        is_stored = matrix is not None and matrix.is_initializer() and len(dims(matrix)) == 2
        is_scaled = any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
        if is_stored and not is_scaled and not node.attributes.get_int("transA"):
            _become(node, "twostroke", OPAQUE_PRODUCT, by_output=node.attributes.get_int("transB", 0))


def lower(graph: ir.Graph) -> None:
    """Only a product of [rows, inputs] has a bias or a matrix stored by output, and Gemm takes no other."""
    for product in products_of(graph):
        if product.by_output:
            _become(product.node, "", "Gemm", transB=1)
        elif product.bias is not None:
            _become(product.node, "", "Gemm")
        else:
            _become(product.node, "", "MatMul")


def _become(node: ir.Node, domain: str, op_type: str, **attributes: int) -> None:
    """In place, so that the node keeps its turn in the graph, its output and its metadata."""
    node.domain = domain
    node.op_type = op_type
    node.attributes.clear()
    for name, value in attributes.items():
        node.attributes[name] = ir.AttrInt64(name, value)
