"""From one trace to a target's prefill and decode graphs, over one weights file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from twostroke.bundle import names
from twostroke.bundle.manifest import Target
from twostroke.bundle.widen import widen
from twostroke.errors import UnsupportedModelError, summary
from twostroke.export.lowering import dense_attention, experts, paged_attention
from twostroke.export.lowering.cache_io import attention_nodes
from twostroke.export.ops import Ops, replace
from twostroke.export.passes import projections, rotary, rows
from twostroke.export.probe import Anatomy
from twostroke.export.trace import module_of
from twostroke.export.weights import write_weights

# 23 has fused RMS norm and RoPE, which onnxruntime has kernels for. TensorRT fuses the plain ops by itself.
OPSETS: dict[Target, int] = {"cpu": 23, "cuda": 23, "tensorrt": 22}


def write_graphs(traced: ir.Model, anatomy: Anatomy, target: Target, folder: Path) -> str:
    """Returns the SHA-256 of the weights file."""
    if len(attention_nodes(traced.graph)) != len(anatomy.layers):
        raise UnsupportedModelError("it computes attention that its logits do not depend on")
    _keep_only_module_names(traced)
    _speed_up(traced, anatomy, target)
    digest = write_weights(traced.graph, folder)

    for file, decode in (names.PREFILL, False), (names.DECODE, True):
        model = traced.clone()
        model.graph.name = Path(file).stem
        if decode:
            _give_logits_for_every_token(model.graph)
        if target != "tensorrt":
            dense_attention.lower(model.graph, anatomy.layers, decode, ragged=target == "cpu")
            model.opset_imports.pop("twostroke")
        else:
            paged_attention.lower(model, anatomy.layers, decode)
            experts.lower_standard(model.graph, decode)
        _name_axes(model.graph, decode)
        _tidy(model)
        if target == "cpu":
            widen(model)
        ir.save(model, folder / file)
        try:
            onnx.checker.check_model(folder / file)
        except onnx.checker.ValidationError as error:
            raise UnsupportedModelError(f"its graph is not valid ONNX ({summary(error)})") from error
    return digest


def _speed_up(model: ir.Model, anatomy: Anatomy, target: Target) -> None:
    passes: list[Callable[[ir.Graph], None]] = [
        projections.absorb_transposes,
        rows.cancel_transposes,
        rows.drop_batch_axis,
        rows.select_rows_early,
        rows.collapse_reshapes,
        projections.fuse_biases,
    ]
    if target == "cpu":
        passes.insert(0, partial(rotary.fold_rotary, layers=anatomy.layers))
    if target != "tensorrt":  # which merges sibling products by itself
        passes += [projections.merge_projections, experts.lower_fused]
    _tidy(model)
    for each in passes:
        each(model.graph)
        model.graph.sort()
        common.RemoveUnusedNodesPass()(model)


def _give_logits_for_every_token(graph: ir.Graph) -> None:
    (indices,) = (value for value in graph.inputs if value.name == names.LOGIT_INDICES)
    aliases = [indices]
    for alias in aliases:
        for node in alias.consumers():
            if node.op_type in ("Cast", "Reshape"):
                aliases.append(node.outputs[0])
            elif node.op_type == "Gather" and node.inputs[1] is alias:
                replace(node, Ops(graph, node).Identity(node.inputs[0]))
    ops = Ops(graph)
    every = ops.Range(0, ops.Squeeze(ops.Shape(graph.inputs[0])), 1)
    indices.replace_all_uses_with(ops.Cast(every, to=ir.DataType.INT32))
    graph.inputs.remove(indices)


def _name_axes(graph: ir.Graph, decode: bool) -> None:
    tokens, rows = ("sequences", "sequences") if decode else ("tokens", "rows")
    for value in (*graph.inputs, *graph.outputs):
        axis = {names.INPUT_IDS: tokens, names.POSITION_IDS: tokens, names.LOGIT_INDICES: rows, names.LOGITS: rows}
        if value.name in axis and value.shape is not None:
            value.shape = ir.Shape([axis[value.name], *value.shape[1:]])


def _keep_only_module_names(model: ir.Model) -> None:
    """torch records stack traces, which hold paths of the exporting machine."""
    modules = {node: module_of(node) for node in model.graph.all_nodes()}
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node, module in modules.items():
        node.metadata_props["module"] = module
        for value in node.outputs:
            value.metadata_props.clear()
    model.producer_name, model.producer_version = "twostroke", None


def _tidy(model: ir.Model) -> None:
    model.graph.sort()
    ir.passes.Sequential(
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.CommonSubexpressionEliminationPass(),
        common.NameFixPass(),
    )(model)
