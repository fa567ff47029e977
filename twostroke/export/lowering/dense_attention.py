"""Attention for onnxruntime: GroupQueryAttention, over a cache with one row for each sequence."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer
from twostroke.export.lowering.cache_io import add_cache, add_index_input, attention_nodes
from twostroke.export.ops import Ops, dims, replace

_ZERO, _ONE = np.int32(0), np.int32(1)
_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", *[""] * 6, "query_seqlens"),
)


def lower(graph: ir.Graph, layers: tuple[AttentionLayer, ...], decode: bool, ragged: bool) -> None:
    """Unless `ragged`, a run takes one sequence, or one token for each: only the CPU's kernel is known to take more."""
    rows = _Rows(graph, decode, ragged)
    for node, index in attention_nodes(graph):
        layer, ops = layers[index], Ops(graph, node)
        inputs = dict(zip(_INPUTS, (rows.pad(ops, each) for each in _fewest(node.inputs[:3])), strict=False))
        inputs |= {"seqlens_k": rows.last, "total_sequence_length": rows.longest}
        inputs |= {"query_seqlens": rows.lengths} if rows.lengths else {}
        attributes = {"num_heads": layer.heads, "kv_num_heads": layer.kv_heads, "scale": layer.scale}
        attributes |= {"local_window_size": layer.window or -1, "softcap": layer.softcap or 0.0}
        if len(node.inputs) == 5:
            # The kernel looks a token up in tables, which must be as long as the cache: ours go by packed index.
            pads = ops.Concat([0, 0], ops.Cast(ops.Unsqueeze(rows.longest, [0]), to=ir.DataType.INT64), [0], axis=0)
            cos, sin = (ops.Pad(ops.Reshape(each, [-1, layer.head_size // 2]), pads) for each in node.inputs[3:])
            inputs |= {"cos_cache": cos, "sin_cache": sin, "position_ids": rows.source}
            attributes["do_rotary"] = 1
        with add_cache(graph, node, index, "sequences", layer.kv_heads, "capacity", layer.head_size) as (past, present):
            inputs |= {"past_key": past[0], "past_value": past[1]}
            ordered = [inputs.get(name) for name in _INPUTS[: max(map(_INPUTS.index, inputs)) + 1]]
            output, *present[:] = ops.node("GroupQueryAttention", ordered, attributes, "com.microsoft", outputs=3)
        replace(node, rows.unpad(ops, output))


def _fewest(heads: Sequence[ir.Value | None]) -> Sequence[ir.Value | None]:
    """Q, K and V as the one tensor that they were split from, if there is one."""
    split = heads[0].producer() if heads[0] is not None else None
    return split.inputs[:1] if split and split.op_type == "Split" and tuple(split.outputs) == tuple(heads) else heads


class _Rows:
    """The way between the graph's packed [tokens, width] and the kernel's padded [sequences, most tokens, width]."""

    def __init__(self, graph: ir.Graph, decode: bool, ragged: bool) -> None:
        ops = Ops(graph)
        offsets = None if decode or not ragged else add_index_input(graph, names.QUERY_OFFSETS, "sequences + 1")
        self.last = add_index_input(graph, names.CACHED_LENGTHS, "sequences")  # each sequence's last cache index
        self.lengths = self._real = None
        self._sequences = None if decode or ragged else ops.Shape(self.last)
        if self._sequences:
            each = ops.Div(ops.Shape(graph.inputs[0]), self._sequences)
            self.last = ops.Add(self.last, ops.Cast(ops.Sub(each, 1), to=ir.DataType.INT32))
        elif offsets is None:
            self.source = ops.Unsqueeze(ops.Range(0, ops.Squeeze(ops.Shape(self.last)), 1), [1])
        else:
            starts, ends = ops.Slice(offsets, [0], [-1]), ops.Slice(offsets, [1], [np.iinfo(np.int64).max])
            self.lengths = ops.Sub(ends, starts)
            self.last = ops.Sub(ops.Add(self.last, self.lengths), _ONE)
            tokens = ops.Add(
                ops.Unsqueeze(starts, [1]), ops.Range(_ZERO, ops.ReduceMax(self.lengths, keepdims=0), _ONE)
            )
            own_last = ops.Unsqueeze(ops.Sub(ends, _ONE), [1])
            # Padding repeats a sequence's own token, never a neighbour's.
            self.source = ops.Cast(ops.Min(tokens, own_last), to=ir.DataType.INT64)
            self._real = ops.Transpose(ops.NonZero(ops.LessOrEqual(tokens, own_last)))
        self.longest = ops.Add(ops.ReduceMax(self.last, keepdims=0), _ONE)

    def pad(self, ops: Ops, packed: ir.Value | None) -> ir.Value:
        if self._sequences:
            return ops.Reshape(packed, ops.Concat(self._sequences, [-1, dims(packed)[-1]], axis=0))
        return ops.Gather(packed, self.source) if self._real else ops.Unsqueeze(packed, [1])

    def unpad(self, ops: Ops, padded: ir.Value) -> ir.Value:
        if self._sequences:
            return ops.Flatten(padded, axis=2)
        return ops.GatherND(padded, self._real) if self._real else ops.Squeeze(padded, [1])
