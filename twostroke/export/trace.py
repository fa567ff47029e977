"""Traces the unmodified model into ONNX, with attention and experts as opaque nodes."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.errors import UnsupportedModelError, summary
from twostroke.export.attention import opaque_attention, swap_attention
from twostroke.export.eager import logits_of
from twostroke.export.experts import swap_experts
from twostroke.export.length import pin_rope
from twostroke.export.probe import Anatomy
from twostroke.export.source import sharing_copy
from twostroke.progress import Progress


def trace(model: PreTrainedModel, anatomy: Anatomy, opset: int, progress: Progress) -> ir.Model:
    """A graph from packed input_ids, position_ids and logit_indices to logits."""
    traceable = _Traceable(model, anatomy)
    example = tuple(torch.arange(count, dtype=torch.int32) for count in (5, 5, 3))
    dynamic = torch.export.Dim.DYNAMIC

    progress("tracing")
    with _refusing_failures():
        program = torch.export.export(traceable, example, dynamic_shapes=[{0: dynamic}] * 3, strict=False)
    _check_holds_for_every_length(program, anatomy.length.tokens)
    _select_rows_directly(program)

    progress("converting to ONNX")
    with _refusing_failures():
        exported = torch.onnx.export(
            program,
            input_names=[names.INPUT_IDS, names.POSITION_IDS, names.LOGIT_INDICES],
            output_names=[names.LOGITS],
            opset_version=opset,
            optimize=False,
            verbose=False,
        )
    assert exported is not None
    progress("simplifying the graph")
    with _weights_hidden(
        exported.model.graph, {name for name, _ in traceable.named_parameters(remove_duplicate=False)}
    ):
        exported.optimize()
    _check_ignores_packing(exported.model.graph)
    return exported.model


class _Traceable(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, anatomy: Anatomy) -> None:
        super().__init__()
        self.model = sharing_copy(model)
        self._layers = anatomy.layers
        pin_rope(self.model)
        swap_experts(self.model)
        self.eval()

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, logit_indices: torch.Tensor) -> torch.Tensor:
        layers = enumerate(self._layers)

        def attend(_module: object, *heads: Any, **named: Any) -> tuple[torch.Tensor, None]:
            query, key, value = (*heads, *(named[name] for name in ("query", "key", "value") if name in named))[:3]
            return opaque_attention(*next(layers), query, key, value), None

        swap_attention(self.model, attend, lambda **_: None)
        return logits_of(self.model, input_ids, position_ids, logit_indices.long())


@contextlib.contextmanager
def _refusing_failures() -> Iterator[None]:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # torch prints the partial graph there
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if "data-dependent" in str(cause):
            raise UnsupportedModelError("its control flow depends on the data, so no one graph holds it") from error
        raise UnsupportedModelError(f"torch cannot trace it ({summary(cause)[:200]})") from error


def _check_holds_for_every_length(program: torch.export.ExportedProgram, max_length: int) -> None:
    """A Python branch on the length leaves only its side of the branch in the trace, and a bound behind."""
    for bounds in program.range_constraints.values():
        if bounds.lower > 2 or bounds.upper < max_length:
            raise UnsupportedModelError(f"it takes another path outside lengths {bounds.lower} to {bounds.upper}")


def _select_rows_directly(program: torch.export.ExportedProgram) -> None:
    """`x[:, rows]` as one Gather. General indexing would convert to a GatherND between two transposes."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor):
        tensor, (*leading, index) = node.args
        rows = index.meta["val"] if index is not None else None
        if not any(leading) and rows is not None and rows.ndim == 1 and rows.dtype == torch.int64:
            node.target, node.args = torch.ops.aten.index_select.default, (tensor, len(leading), index)
    program.graph_module.recompile()


@contextlib.contextmanager
def _weights_hidden(graph: ir.Graph, parameters: set[str]) -> Iterator[None]:
    """The optimizer folds small weights and not large ones. Hidden, a test's model takes the path of a real one."""
    hidden = {value: value.const_value for name, value in graph.initializers.items() if name in parameters}
    for value in hidden:
        del graph.initializers[value.name or ""]
        value.const_value = None
        graph.inputs.append(value)
    yield
    for value, tensor in hidden.items():
        graph.inputs.remove(value)
        if value.uses():
            value.const_value = tensor
            graph.register_initializer(value)


def _check_ignores_packing(graph: ir.Graph) -> None:
    """A token's index in the packed batch means nothing. Some models use it only far beyond the probe's length."""
    for node in graph.all_nodes():
        if node.op_type == "Range" and "aten.arange" in node.metadata_props.get("pkg.torch.onnx.fx_node", ""):
            raise UnsupportedModelError(f"it counts positions itself, ignoring position_ids (in {module_of(node)})")


def module_of(node: ir.Node) -> str:
    """The path of the torch module that a traced node came from."""
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("'")[1::2]
    return scopes[-2].removeprefix("model").removeprefix(".") or "the model" if len(scopes) > 1 else "the model"
