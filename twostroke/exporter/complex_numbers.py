"""Rewrites a traced program's complex arithmetic as arithmetic on real and imaginary parts. ONNX has no other.

An operator with no rule here gets its complex operands back, and is left to torch's converter, which knows a few more.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

_aten = torch.ops.aten

# These are linear over the reals in their complex operands, and so act on each part alone.
_PARTWISE = {
    *(_aten.alias, _aten.clone, _aten.detach, _aten.expand, _aten.flip, _aten.permute, _aten.repeat, _aten.transpose),
    *(_aten.view, _aten._unsafe_view, _aten.squeeze, _aten.unsqueeze, _aten.select, _aten.slice),
    *(_aten.index, _aten.index_select, _aten.gather, _aten.neg, _aten.sum, _aten.mean),
}
_PARTWISE_IF_ALL_COMPLEX = {_aten.add, _aten.sub, _aten.cat, _aten.stack}


class _Parts(NamedTuple):
    real: Any  # a node or a number
    imaginary: Any


def as_real_parts(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Returns the same program if it has no complex tensor."""
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    if not any(_is_complex(node) for graph in graphs for node in graph.nodes):
        return program
    program = program.run_decompositions({})  # one graph, with no write in place: the parts are copies
    graph = program.graph
    for check in graph.find_nodes(op="call_function", target=_aten._assert_tensor_metadata.default):
        graph.erase_node(check)  # it would keep a complex tensor alive
    known: dict[Node, _Parts] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and any(map(_is_complex, (node, *node.all_input_nodes))):
            with graph.inserting_before(node):
                _Rewrite(node, known).apply()
    graph.eliminate_dead_code()
    program.graph_module.recompile()
    return program


def _is_complex(operand: object) -> bool:
    value = operand.meta.get("val") if isinstance(operand, Node) else operand
    return isinstance(value, complex) or (isinstance(value, torch.Tensor) and value.is_complex())


class _Rewrite:
    """Of one node. `known` holds the parts of the complex nodes before it."""

    def __init__(self, node: Node, known: dict[Node, _Parts]) -> None:
        self._node = node
        self._known = known

    def apply(self) -> None:
        """The node keeps its name and its value. If every reader has a rule too, nothing reads it in the end."""
        node = self._node
        result = self._result(getattr(node.target, "overloadpacket", None), *node.args)
        if result is None:
            return
        if isinstance(result, _Parts):
            self._known[node] = result
            node.target = _aten.view_as_complex.default
            node.args = (self._pairs(result),)
        else:
            node.target = _aten.alias.default
            node.args = (result,)
        node.kwargs = {}

    def _result(self, operator: Any, *operands: Any) -> _Parts | Node | None:
        if any(map(self._node.kwargs.get, ("dtype", "alpha"))):
            return None
        if operator is _aten.view_as_complex:
            return self._unpair(operands[0])
        if operator is _aten.view_as_real:
            return self._pairs(self._parts(operands[0]))
        if operator is _aten.polar:
            return self._polar(*operands)
        if operator is _aten.mul:
            return self._multiply(*operands)
        if operator in (_aten._conj, _aten.conj_physical):
            real, imaginary = self._parts(operands[0])
            return _Parts(real, self._call(_aten.neg.default, imaginary))
        if operator is _aten.exp:
            real, imaginary = self._parts(operands[0])
            return self._polar(self._call(_aten.exp.default, real), imaginary)
        if operator in _PARTWISE or (operator in _PARTWISE_IF_ALL_COMPLEX and self._adds_only_complex_tensors()):
            return _Parts(self._on_part(0), self._on_part(1))
        return None

    def _adds_only_complex_tensors(self) -> bool:
        first = self._node.args[0]
        terms = first if isinstance(first, list | tuple) else self._node.args
        return all(isinstance(term, Node) and _is_complex(term) for term in terms)

    def _on_part(self, index: int) -> Node:
        operands = map_arg(self._node.args, lambda each: self._parts(each)[index] if _is_complex(each) else each)
        return self._call(self._node.target, *operands, **self._node.kwargs)

    def _polar(self, length: Node, angle: Node) -> _Parts:
        cosine = self._call(_aten.cos.default, angle)
        sine = self._call(_aten.sin.default, angle)
        return _Parts(self._times(length, cosine), self._times(length, sine))

    def _multiply(self, left: Any, right: Any) -> _Parts:
        if not _is_complex(right):
            return _Parts(*(self._times(part, right) for part in self._parts(left)))
        c, d = self._parts(right)
        if not _is_complex(left):
            return _Parts(self._times(left, c), self._times(left, d))
        a, b = self._parts(left)  # (a + bi)(c + di)
        real = self._call(_aten.sub.Tensor, self._times(a, c), self._times(b, d))
        imaginary = self._call(_aten.add.Tensor, self._times(a, d), self._times(b, c))
        return _Parts(real, imaginary)

    def _times(self, left: Node, right: Any) -> Node:
        return self._call(_aten.mul.Tensor, left, right)

    def _parts(self, number: Node | complex) -> _Parts:
        if isinstance(number, complex):
            return _Parts(number.real, number.imag)
        if number not in self._known:  # a stored tensor, or the result of an operator with no rule
            self._known[number] = self._unpair(self._call(_aten.view_as_real.default, number))
        return self._known[number]

    def _unpair(self, pairs: Node) -> _Parts:
        return _Parts(self._call(_aten.select.int, pairs, -1, 0), self._call(_aten.select.int, pairs, -1, 1))

    def _pairs(self, parts: _Parts) -> Node:
        return self._call(_aten.stack.default, list(parts), -1)

    def _call(self, operator: Any, *operands: Any, **options: Any) -> Node:
        added = self._node.graph.call_function(operator, operands, options)
        values = map_arg(operands, lambda each: each.meta["val"])
        added.meta = self._node.meta | {"val": operator(*values, **options)}
        return added
