"""Attention for onnxruntime: GroupQueryAttention, over a cache with one row for each sequence."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer, StateTensor
from twostroke.bundle.nodes import producer
from twostroke.exporter.attention import Operands
from twostroke.exporter.lowering.cache_io import (
    add_index_input,
    add_state_input,
    add_state_outputs,
    attention_nodes,
    state_of,
)
from twostroke.exporter.ops import Ops, dims, replace

_ZERO = np.int32(0)
_ONE = np.int32(1)
_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "", "head_sink", *[""] * 4, "query_seqlens"),
)


def lower(
    graph: ir.Graph, layers: tuple[AttentionLayer, ...], state: tuple[StateTensor, ...], decode: bool, ragged: bool
) -> None:
    """Unless `ragged`, a run takes one sequence, or one token for each."""
    if not layers:
        return
    ops = Ops(graph)
    ragged = ragged and not decode
    offsets = add_index_input(graph, names.QUERY_OFFSETS, "sequences + 1") if ragged else None
    cached = add_index_input(graph, names.CACHED_LENGTHS, "sequences")
    rows = Padding(ops, offsets) if offsets else _Equal(ops, graph.inputs[0], cached)
    last = cached if decode else ops.Sub(ops.Add(cached, rows.lengths), _ONE)  # each sequence's last cache index
    longest = ops.Add(ops.ReduceMax(last, keepdims=0), _ONE)
    for node, index in attention_nodes(graph):
        layer = layers[index]
        ops = Ops(graph, node)
        operands = Operands.of(node, layer)
        heads = [rows.pad(ops, each) for each in _fewest(operands.heads)]
        inputs = {"seqlens_k": last, "total_sequence_length": longest}
        if ragged:
            inputs["query_seqlens"] = rows.lengths
        if operands.angles:
            # The kernel looks a token up in tables, which must be as long as the cache: ours go by packed index.
            pads = ops.Concat([0, 0], ops.Cast(ops.Unsqueeze(longest, [0]), to=ir.DataType.INT64), [0], axis=0)
            cos, sin = (ops.Pad(ops.Reshape(each, [-1, layer.head_size // 2]), pads) for each in operands.angles)
            inputs |= {"cos_cache": cos, "sin_cache": sin, "position_ids": rows.source}
        cache = state_of(state, index)
        past = [add_state_input(graph, tensor, tensor.dense_shape("sequences", "capacity")) for tensor in cache]
        inputs["past_key"], inputs["past_value"] = past
        output, *present = group_query_attention(ops, layer, heads, operands.sinks, inputs)
        add_state_outputs(graph, cache, past, present)
        replace(node, rows.unpad(ops, output))


def group_query_attention(
    ops: Ops,
    layer: AttentionLayer,
    heads: Sequence[ir.Value],
    sinks: Sequence[ir.Value | None],
    others: Mapping[str, ir.Value],
) -> list[ir.Value]:
    """The other inputs go by the operator's names for them. Returns the output, and the present keys and values."""
    inputs: dict[str, ir.Value | None] = dict(zip(("query", "key", "value"), heads, strict=False))
    inputs |= others
    if layer.sinks:
        inputs["head_sink"] = sinks[0]
    attributes = {"num_heads": layer.heads, "kv_num_heads": layer.kv_heads, "scale": layer.scale}
    attributes |= {"local_window_size": layer.window or -1, "softcap": layer.softcap or 0.0}
    if "cos_cache" in inputs:
        attributes["do_rotary"] = 1
    ordered = [inputs.get(name) for name in _INPUTS[: max(map(_INPUTS.index, inputs)) + 1]]
    return ops.node("GroupQueryAttention", ordered, attributes, "com.microsoft", outputs=3)


def _fewest(heads: Sequence[ir.Value | None]) -> Sequence[ir.Value | None]:
    """Q, K and V as the one tensor that they were split from, if there is one."""
    split = producer(heads[0], "Split")
    return split.inputs[:1] if split and tuple(split.outputs) == tuple(heads) else heads


class Padding:
    """The way between packed [tokens, width] and a kernel's padded [sequences, most tokens, width]."""

    def __init__(self, ops: Ops, offsets: ir.Value) -> None:
        starts = ops.Slice(offsets, [0], [-1])
        ends = ops.Slice(offsets, [1], [np.iinfo(np.int64).max])
        self.lengths = ops.Sub(ends, starts)
        tokens = ops.Add(ops.Unsqueeze(starts, [1]), ops.Range(_ZERO, ops.ReduceMax(self.lengths, keepdims=0), _ONE))
        own_last = ops.Unsqueeze(ops.Sub(ends, _ONE), [1])
        # Padding repeats a sequence's own token, never a neighbour's.
        self.source = ops.Cast(ops.Min(tokens, own_last), to=ir.DataType.INT64)
        self._real = ops.Transpose(ops.NonZero(ops.LessOrEqual(tokens, own_last)))

    def pad(self, ops: Ops, packed: ir.Value | None) -> ir.Value:
        return ops.Gather(packed, self.source)

    def unpad(self, ops: Ops, padded: ir.Value) -> ir.Value:
        return ops.GatherND(padded, self._real)


class _Equal:
    """As Padding, where every sequence has as many new tokens as the others."""

    def __init__(self, ops: Ops, tokens: ir.Value, by_sequence: ir.Value) -> None:
        self._sequences = ops.Shape(by_sequence)
        self.lengths = ops.Cast(ops.Div(ops.Shape(tokens), self._sequences), to=ir.DataType.INT32)
        self.source = ops.Reshape(
            ops.Range(0, ops.Squeeze(ops.Shape(tokens)), 1), ops.Concat(self._sequences, [-1], axis=0)
        )

    def pad(self, ops: Ops, packed: ir.Value | None) -> ir.Value:
        return ops.Reshape(packed, ops.Concat(self._sequences, [-1, dims(packed)[-1]], axis=0))

    def unpad(self, ops: Ops, padded: ir.Value) -> ir.Value:
        return ops.Flatten(padded, axis=2)
