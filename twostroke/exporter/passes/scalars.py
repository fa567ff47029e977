"""Keeps a 16-bit model's Python numbers exact.

In `x * 0.22`, torch computes in fp32 and rounds the result. Its converter rounds 0.22 to x's dtype instead. That error
is the same for every element, and so adds up where rounding would cancel.
"""

import onnx_ir as ir
import torch
from transformers.activations import NewGELUActivation

from twostroke.exporter.narrow import NARROW
from twostroke.exporter.ops import replace

_aten = torch.ops.aten
_ARITHMETIC = {_aten.add, _aten.sub, _aten.rsub, _aten.mul, _aten.div}


def use_torchs_gelu(model: torch.nn.Module) -> None:
    """transformers spells this one out, with two such numbers. With their Casts it would take a GPU twelve kernels."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is NewGELUActivation:
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))


def widen_arithmetic(program: torch.export.ExportedProgram) -> None:
    """Computes in fp32 wherever the tensor's dtype cannot hold the number."""
    graph = program.graph
    for node in filter(_would_round_its_number, list(graph.nodes)):
        tensor, number = node.args
        with graph.inserting_before(node):
            wide = graph.call_function(_aten._to_copy.default, (tensor,), {"dtype": torch.float32})
            result = graph.call_function(node.target, (wide, number), node.kwargs)
        for added in wide, result:
            added.meta = node.meta | {"val": node.meta["val"].float()}
        node.target = _aten._to_copy.default
        node.args = (result,)
        node.kwargs = {"dtype": node.meta["val"].dtype}
    program.graph_module.recompile()


def drop_idle_casts(graph: ir.Graph) -> None:
    """Once a graph is all fp32, those Casts do nothing but keep the CPU kernels from fusing the arithmetic."""
    for node in list(graph):
        if node.op_type in ("Add", "Sub", "Mul", "Div") and any(map(_is_stored_number, node.inputs)):
            for cast in filter(_is_idle_cast, (*node.predecessors(), *node.successors())):
                assert cast.inputs[0] is not None
                replace(cast, cast.inputs[0])


def _would_round_its_number(node: torch.fx.Node) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _ARITHMETIC or len(node.args) != 2:
        return False
    tensor, number = node.args
    if not isinstance(tensor, torch.fx.Node) or not isinstance(number, int | float):
        return False
    dtype = getattr(tensor.meta.get("val"), "dtype", None)
    return dtype in NARROW and torch.tensor(number, dtype=dtype).item() != number


def _is_stored_number(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and value.const_value.size == 1


def _is_idle_cast(node: ir.Node) -> bool:
    if node.op_type != "Cast" or node.outputs[0].is_graph_output():
        return False
    return all(value is not None and value.dtype == ir.DataType.FLOAT for value in (*node.inputs, *node.outputs))
