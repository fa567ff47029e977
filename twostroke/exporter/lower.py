"""The last lowering: from a prepared trace, rounded or not, to a bundle's graph files. The trace is left as it was."""

from pathlib import Path

import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer, Head, StateTensor
from twostroke.exporter.graphs import Job, save
from twostroke.exporter.lowering import dense_attention, experts, paged_attention, recurrent, uncached_attention
from twostroke.exporter.ops import Ops, replace


def lower_decoder(
    traced: ir.Model, layers: tuple[AttentionLayer, ...], state: tuple[StateTensor, ...], job: Job
) -> None:
    for file, decode in (names.PREFILL, False), (names.DECODE, True):
        lowered = traced.clone()
        graph = lowered.graph
        graph.name = Path(file).stem
        if decode:
            _give_logits_for_every_token(graph)
        if job.target.page_size:
            paged_attention.lower(lowered, layers, state, job.target.page_size, decode)
            recurrent.lower_plugins(lowered, state, decode)
        else:
            dense_attention.lower(graph, layers, state, decode, ragged=job.target.ragged)
            recurrent.lower_dense(graph, state, job.target.ragged and not decode, job.target.on_gpu)
        experts.lower(lowered, job.target)
        _name_axes(graph, "sequences" if decode else "tokens", names.INPUT_IDS, names.POSITION_IDS)
        _name_axes(graph, "sequences" if decode else "rows", names.LOGIT_INDICES, names.LOGITS)
        save(lowered, file, job)


def lower_encoder(traced: ir.Model, layers: tuple[AttentionLayer, ...], head: Head | None, job: Job) -> ir.Graph:
    """Returns the graph that it saved."""
    lowered = traced.clone()
    graph = lowered.graph
    if not layers:  # a padded encoder, whose attention was traced with the rest
        save(lowered, names.MODEL, job)
        return graph
    uncached_attention.lower(lowered, layers, job.target)
    experts.lower(lowered, job.target)
    _name_axes(graph, "tokens", *(value.name for value in (*graph.inputs, *graph.outputs)))
    _name_axes(graph, "sequences + 1", names.QUERY_OFFSETS)
    if head == "sequence":
        _name_axes(graph, "sequences", names.LOGITS)
    save(lowered, names.MODEL, job)
    return graph


def _name_axes(graph: ir.Graph, axis: str, *tensors: str | None) -> None:
    """Names the first axis of those of the graph's inputs and outputs."""
    for value in (*graph.inputs, *graph.outputs):
        if value.name in tensors and value.shape is not None:
            value.shape = ir.Shape([axis, *value.shape[1:]])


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
