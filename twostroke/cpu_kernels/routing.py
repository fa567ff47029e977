"""One node for a mixture's choice of experts, and one for its weighted sum. The banks have been fused already."""

from itertools import takewhile
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from twostroke.bundle.nodes import producer
from twostroke.cpu_kernels import DOMAIN
from twostroke.cpu_kernels.formula import Formula, following
from twostroke.cpu_kernels.nodes import constant, only_reader, substitute

_MOST_EXPERTS = 4096  # as in src/routing.h
_UNSCALED, _BY_THEIR_SUM, _SOFTMAX = range(3)  # as src/routing.h's Scaling


class _Path(NamedTuple):
    """Nodes that each read the last one's output, which nothing else reads."""

    source: ir.Value
    nodes: list[ir.Node]


def fuse_routing(bank: ir.Node) -> None:
    if (bank.domain, bank.op_type) == (DOMAIN, "Experts"):
        _fuse_sum(bank)
        _fuse_choice(bank)


def _fuse_choice(bank: ir.Node) -> None:
    """For a router that takes the best of its scores. `exporter.lowering.experts` writes the nodes that follow it."""
    rows = _path_to(bank.inputs[0], "Unsqueeze", "Expand", "Reshape")
    route = _path_to(bank.inputs[1], "Reshape", "Equal", "Cast")
    top = producer(route.source, "TopK") if route else None
    if rows is None or route is None or top is None or only_reader(top.outputs[1], "Reshape") is not route.nodes[0]:
        return
    experts = bank.attributes["experts"].as_int()
    width = bank.attributes["width"].as_int()
    (choices,) = _operand(top) or [0]
    operands = [_operand(node) for node in (*rows.nodes, *route.nodes[:2])]
    is_spread = operands == [[1], [1, choices, 1], [-1, width], [-1, 1], list(range(experts))]
    is_best_first = top.attributes.get_int("largest", 1) == top.attributes.get_int("sorted", 1) == 1
    scores = top.inputs[0]
    is_of_tokens = _is_matrix(rows.source) and _is_matrix(scores) and _is_along_rows(top)
    if not (is_spread and is_best_first and is_of_tokens) or experts > _MOST_EXPERTS:
        return
    if not _is_ready_before(rows.source, top):  # the rows may have been scaled by the scores
        return

    softmax = _path_to(scores, "Softmax")
    if softmax and not _is_along_rows(softmax.nodes[0]):
        softmax = None
    scaling, scaling_nodes = _scaling(top.outputs[0])
    weights = (scaling_nodes[-1] if scaling_nodes else top).outputs[0]
    old = [*(softmax.nodes if softmax else ()), *scaling_nodes, *rows.nodes, *route.nodes, top]
    attributes = {"choices": choices, "softmax_first": int(softmax is not None), "scaling": scaling}
    outputs = [weights, rows.nodes[-1].outputs[0], route.nodes[-1].outputs[0]]
    substitute(old, "Route", [softmax.source if softmax else scores, rows.source], attributes, outputs)


def _scaling(best: ir.Value) -> tuple[int, list[ir.Node]]:
    """What is done to the chosen scores before anything else reads them, and by which nodes."""
    softmax = only_reader(best, "Softmax")
    if softmax and _is_along_rows(softmax):
        return _SOFTMAX, [softmax]
    readers = {node.op_type: node for node in best.consumers() if not node.domain}
    if len(best.uses()) == 2 and set(readers) == {"ReduceSum", "Div"} and not best.is_graph_output():
        total, divide = readers["ReduceSum"], readers["Div"]
        is_of_rows = _operand(total) in ([1], [-1]) and total.attributes.get_int("keepdims", 1) == 1
        if is_of_rows and divide.inputs[0] is best and only_reader(total.outputs[0], "Div") is divide:
            return _BY_THEIR_SUM, [total, divide]
    return _UNSCALED, []


def _fuse_sum(bank: ir.Node) -> None:
    reshape = only_reader(bank.outputs[0], "Reshape")
    product = only_reader(reshape.outputs[0], "Mul") if reshape else None
    total = only_reader(product.outputs[0], "ReduceSum") if product else None
    if reshape is None or product is None or total is None:
        return
    weights = _path_to(product.inputs[1], "Unsqueeze")
    if weights is None or not _is_matrix(weights.source) or _operand(weights.nodes[0]) not in ([2], [-1]):
        return
    assert weights.source.shape is not None
    width = bank.attributes["width"].as_int()
    is_over_choices = _operand(total) in ([1], [-2]) and total.attributes.get_int("keepdims", 1) == 0
    if not is_over_choices or _operand(reshape) != [-1, weights.source.shape[1], width]:
        return

    inputs = [bank.outputs[0], weights.source]
    trailing = following(total, width)
    after = Formula(total.outputs, inputs, trailing)
    old = [*weights.nodes, reshape, product, total, *trailing]
    substitute(old, "WeightedSum", inputs, {"after": ir.AttrInt64s("after", after.steps)}, old[-1].outputs)


def _path_to(value: ir.Value | None, *op_types: str) -> _Path | None:
    """The nodes of these types, in this order, that give the value. It too must have one reader."""
    nodes: list[ir.Node] = []
    for op_type in reversed(op_types):
        node = producer(value, op_type)
        if value is None or node is None or len(value.uses()) != 1 or value.is_graph_output():
            return None
        nodes.insert(0, node)
        value = node.inputs[0]
    return None if value is None else _Path(value, nodes)


def _operand(node: ir.Node) -> list[int] | None:
    """Its second input, if that is a vector that the graph itself holds."""
    tensor = constant(node.inputs[1]) if len(node.inputs) > 1 else None
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or len(tensor.shape) != 1:
        return None
    return list(np.asarray(tensor.numpy()).tolist())


def _is_matrix(value: ir.Value | None) -> bool:
    """With a row for each token."""
    if value is None or value.dtype != ir.DataType.FLOAT or value.shape is None or len(value.shape) != 2:
        return False
    return not isinstance(value.shape[0], int)


def _is_ready_before(value: ir.Value, node: ir.Node) -> bool:
    earlier = list(takewhile(lambda each: each is not node, node.graph or ()))
    return value.producer() is None or value.producer() in earlier


def _is_along_rows(node: ir.Node) -> bool:
    return node.attributes.get_int("axis", -1) in (1, -1)
