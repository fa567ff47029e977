"""Traces a torch module into ONNX."""

import contextlib
import io
import linecache
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from transformers import PreTrainedModel

from twostroke.bundle.manifest import AttentionLayer
from twostroke.errors import UnsupportedModelError, summary
from twostroke.exporter.attention import opaque_attention, swap_attention
from twostroke.exporter.complex_numbers import as_real_parts
from twostroke.exporter.eager import sharing_copy
from twostroke.exporter.experts import swap_experts
from twostroke.exporter.length import pin_rope
from twostroke.exporter.pace import paced
from twostroke.exporter.passes import scalars
from twostroke.exporter.placeholders import hide_narrow_weights, narrow_weights
from twostroke.progress import Progress

_TORCH = f"{Path(torch.__file__).parent}/"
_TWOSTROKE = f"{Path(__file__).parents[1]}/"
_PYTHON = f"{Path(contextlib.__file__).parent}/"


def copy_to_trace(model: PreTrainedModel) -> PreTrainedModel:
    """It shares the model's weights, and gives the same answers."""
    copy = sharing_copy(model)
    pin_rope(copy)
    if copy.dtype != torch.float32:
        scalars.use_torchs_gelu(copy)
    return copy


class Opaque(torch.nn.Module):
    """The base of what is traced for a transformers model: the unmodified model, with attention and experts opaque."""

    def __init__(self, model: PreTrainedModel, layers: tuple[AttentionLayer, ...]) -> None:
        super().__init__()
        self.model = copy_to_trace(model)
        self._layers = layers
        swap_experts(self.model)
        self.eval()

    def swap_attention(self) -> None:
        """To be called at the start of `forward`, which numbers the layers as it meets them."""
        layers = enumerate(self._layers)

        def attend(_module: object, *heads: Any, **named: Any) -> tuple[torch.Tensor, None]:
            query, key, value = (*heads, *(named[name] for name in ("query", "key", "value") if name in named))[:3]
            return opaque_attention(*next(layers), query, key, value, named), None

        swap_attention(self.model, attend, lambda **_: None)


def trace_packed(
    traceable: Opaque,
    sizes: dict[str, int],
    outputs: Sequence[str],
    max_length: int,
    opset: int,
    progress: Progress,
    may_count: bool = False,
) -> ir.Model:
    """`sizes` names the int32 vectors that `forward` takes, and gives each a length to trace at."""
    example = tuple(torch.zeros(size, dtype=torch.int32) for size in sizes.values())
    with progress.stage("tracing", 1) as advance, paced(traceable.model, advance, 1):
        program = capture(traceable, example, [{0: torch.export.Dim.DYNAMIC}] * len(sizes))
    # A Python branch on the length leaves only its side of the branch in the trace, and a bound behind.
    for symbol, bounds in program.range_constraints.items():
        is_a_length = not free_unbacked_symbols(symbol)  # others count what a mask selects
        if is_a_length and (bounds.lower > 3 or bounds.upper < max_length):
            raise UnsupportedModelError(f"it takes another path outside lengths {bounds.lower} to {bounds.upper}")
    model = to_onnx(program, list(sizes), outputs, opset, progress)
    # A token's index in the packed batch means nothing. Some models use it only far beyond the probe's length.
    counts = counts_in(model.graph)
    if counts and not may_count:
        raise UnsupportedModelError(f"it counts positions itself, ignoring position_ids (in {module_of(counts[0])})")
    return model


def counts_in(graph: ir.Graph) -> list[ir.Node]:
    """Each `torch.arange` whose size varies. The optimizer has folded the others."""
    ranges = [node for node in graph.all_nodes() if node.op_type == "Range"]
    return [node for node in ranges if "aten.arange" in node.metadata_props.get("pkg.torch.onnx.fx_node", "")]


def capture(module: torch.nn.Module, example: tuple[Any, ...], shapes: Any) -> torch.export.ExportedProgram:
    """The module is a private copy. Its weights that are held in 16 bits are replaced."""
    hide_narrow_weights(module)
    with _refusing_failures():
        return torch.export.export(module, example, dynamic_shapes=shapes, strict=False)


def to_onnx(
    program: torch.export.ExportedProgram,
    inputs: Sequence[str],
    outputs: Sequence[str],
    opset: int,
    progress: Progress,
    translations: dict[Any, Any] | None = None,
) -> ir.Model:
    narrow = narrow_weights(program)
    program = as_real_parts(program)
    _select_rows_directly(program)
    scalars.widen_arithmetic(program)
    progress("converting to ONNX")
    with _refusing_failures():
        exported = torch.onnx.export(
            program,
            input_names=inputs,
            output_names=outputs,
            opset_version=opset,
            custom_translation_table=translations,
            optimize=False,
            verbose=False,
        )
    assert exported is not None
    progress("simplifying the graph")
    with _refusing_failures(), _weights_hidden(exported.model.graph, set(program.graph_signature.parameters)):
        exported.optimize()
    _make_the_optimizer_forget(opset)
    for name, value in exported.model.graph.initializers.items():
        value.const_value = narrow.get(name, value.const_value)
    return exported.model


def _make_the_optimizer_forget(opset: int) -> None:
    """Its rules are global, and each keeps the last graph that it saw. That would keep the model's weights for good."""
    given = ir.val("given", ir.DataType.FLOAT, [1])
    node = ir.node("Abs", [given])
    graph = ir.Graph([given], node.outputs, nodes=[node], opset_imports={"": opset})
    torch.onnx.ONNXProgram(ir.Model(graph, ir_version=10), None).optimize()


def module_of(node: ir.Node) -> str:
    """The path of the torch module that a traced node came from, within the wrapper's `model`."""
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "").split("'")[1::2]
    return scopes[-2].partition(".")[2] if len(scopes) > 1 else ""


def users_line(places: Sequence[tuple[str, int | None]]) -> str | None:
    """The innermost of these files and lines that is not torch's, Python's or ours."""
    for file, line in reversed(places):
        is_pythons = file.startswith(_PYTHON) and "-packages" not in file
        is_a_librarys = file.startswith((_TORCH, _TWOSTROKE, "<frozen", "<eval", "torch/")) or "sympy" in file
        if not is_pythons and not is_a_librarys:
            code = linecache.getline(file, line or 0).strip()
            return f"{file}, line {line}" + (f" ({code})" if code else "")
    return None


def line_of(node: torch.fx.Node) -> str | None:
    return users_line(_frames(node))


def is_from_a_torch_layer(node: torch.fx.Node) -> bool:
    frames = _frames(node)
    return bool(frames) and frames[-1][0].startswith(_TORCH)


def _frames(node: torch.fx.Node) -> list[tuple[str, int]]:
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    return [(file, int(line)) for file, line in frames]


@contextlib.contextmanager
def _refusing_failures() -> Iterator[None]:
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # torch prints the partial graph there
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        place = users_line([(frame.filename, frame.lineno) for frame in traceback.extract_tb(cause.__traceback__)])
        at = f" at {place}" if place else ""
        if isinstance(cause, UnsupportedModelError):
            raise UnsupportedModelError(f"{cause}. The call is{at}" if place else str(cause)) from error
        if "complex-valued" in str(cause):
            raise UnsupportedModelError("it computes with complex numbers in a way that ONNX lacks") from error
        missing = re.search(r"No ONNX function found for <OpOverload\(op='(.*?)'", str(cause))
        if missing:
            raise UnsupportedModelError(
                f"it uses {missing[1]}, which torch cannot convert to ONNX. Compute that with other operators"
            ) from error
        if re.search(r"data-dependent|\.numpy\(\) is not supported|data pointer", str(cause)):
            raise UnsupportedModelError(
                f"it reads a tensor's values into Python{at}, so no one graph holds it. Keep them in tensors: "
                "torch.where for a branch, a mask or a gather for a loop, and no .item() or .numpy()"
            ) from error
        raise UnsupportedModelError(f"torch cannot trace it{at} ({summary(cause)[:200]})") from error


def _select_rows_directly(program: torch.export.ExportedProgram) -> None:
    """`x[:, rows]` as one Gather. General indexing would convert to a GatherND between two transposes."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor):
        tensor, (*leading, index) = node.args
        rows = index.meta["val"] if index is not None else None
        if not any(leading) and rows is not None and rows.ndim == 1 and rows.dtype == torch.int64:
            node.target = torch.ops.aten.index_select.default
            node.args = (tensor, len(leading), index)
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
