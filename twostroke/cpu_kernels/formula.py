"""Turns elementwise nodes into the steps that src/formula.h runs."""

from collections.abc import Sequence
from itertools import dropwhile, islice

import onnx_ir as ir

from twostroke.bundle.nodes import producer
from twostroke.cpu_kernels import OPERATIONS
from twostroke.cpu_kernels.nodes import constant

_ARGUMENTS = 2
MOST_NODES = 10  # each takes at most two of the kernel's 24 steps, and a norm takes four
_FURTHEST = 64  # nodes past a product
_FOLDED = ("Add", "Sub", "Mul", "Div", "Neg", "Exp", "Cast")


class Formula:
    def __init__(self, arguments: Sequence[ir.Value], inputs: list[ir.Value], nodes: Sequence[ir.Node] = ()) -> None:
        """What it reads besides its arguments is appended to `inputs`, which are the kernel's."""
        self.steps: list[int] = []
        self._inputs = inputs
        self._numbers = {value: index for index, value in enumerate(arguments)}
        for node in nodes:
            self.add(node)

    def add(self, node: ir.Node) -> None:
        operands = [value for value in node.inputs if value is not None]
        if power := _exponent(node):
            result = base = self._number(operands[0])
            for _ in range(power - 1):
                result = self._step("Mul", result, base)
            self._numbers[node.outputs[0]] = result
        else:
            is_approximate = node.attributes.get_string("approximate") == "tanh"
            operation = f"{node.op_type} tanh" if is_approximate else node.op_type
            self.apply(operation, operands[0], operands[-1], node.outputs[0])

    def apply(self, operation: str, first: ir.Value, second: ir.Value, result: ir.Value) -> None:
        self._numbers[result] = self._step(operation, self._number(first), self._number(second))

    def _number(self, value: ir.Value) -> int:
        if value not in self._numbers:
            self._inputs.append(value)
            self._numbers[value] = self._step("input", len(self._inputs) - 1, 0)
        return self._numbers[value]

    def _step(self, operation: str, first: int, second: int) -> int:
        self.steps += [OPERATIONS.index(operation), first, second]
        return _ARGUMENTS + len(self.steps) // 3 - 1


def is_elementwise(node: ir.Node) -> bool:
    return not node.domain and (node.op_type in OPERATIONS or _exponent(node) > 0)


def is_uniform(value: ir.Value | None, width: int) -> bool:
    """A constant that is the same for every row, or one that onnxruntime will fold, such as a norm's 1 + weight."""
    if (tensor := constant(value)) is not None:
        return tuple(tensor.shape) in ((), (1,), (width,))
    node = producer(value, *_FOLDED)
    if value is None or node is None or value.dtype != ir.DataType.FLOAT:
        return False
    return all(is_uniform(operand, width) for operand in node.inputs)


def following(source: ir.Node, width: int) -> list[ir.Node]:
    """The longest run of elementwise nodes from the source's outputs that leaves only its last value to be read."""
    own = set(source.outputs)  # and the outputs of the nodes that are taken
    later = set(source.outputs)  # and all that depends on them
    taken: list[ir.Node] = []
    best: list[ir.Node] = []
    for node in islice(dropwhile(lambda node: node is not source, source.graph or ()), 1, _FURTHEST):
        if later.isdisjoint(node.inputs):
            continue
        later.update(node.outputs)
        others = [value for value in node.inputs if value not in own]
        if is_elementwise(node) and later.isdisjoint(others) and all(_fits(x, node, width) for x in others):
            taken.append(node)
            if not any(value.is_graph_output() or set(value.consumers()).difference(taken) for value in own):
                best = list(taken)
            own.add(node.outputs[0])
        if len(taken) == MOST_NODES:
            break
    return best


def _fits(value: ir.Value | None, node: ir.Node, width: int) -> bool:
    """Whether the kernel can read it as the node's other operand."""
    return is_uniform(value, width) or _is_alike(value, node)


def _is_alike(value: ir.Value | None, node: ir.Node) -> bool:
    """Whether the node pairs this value's rows with its other operand's. The kernel checks that they are as many."""
    if value is None or value.shape is None:
        return False
    shapes = [each.shape for each in (*node.inputs, *node.outputs) if each is not None and each.shape is not None]
    form, *others = {tuple(size if isinstance(size, int) else None for size in shape) for shape in shapes}
    return not others and form[:-1].count(None) == form.count(None) == 1


def _exponent(node: ir.Node) -> int:
    """Of a square or a cube, and otherwise 0."""
    tensor = constant(node.inputs[1]) if node.op_type == "Pow" else None
    if tensor is None or tuple(tensor.shape) not in ((), (1,)):
        return 0
    return {2.0: 2, 3.0: 3}.get(float(tensor.numpy().item()), 0)
