"""Attention for onnxruntime: GroupQueryAttention, over a cache with one row for each sequence."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer
from twostroke.export.lowering.cache_io import add_cache, add_index_input, attention_nodes
from twostroke.export.ops import Ops, replace

Rearrange = Callable[[Ops, ir.Value | None], ir.Value]


def lower(graph: ir.Graph, layers: tuple[AttentionLayer, ...], decode: bool) -> None:
    ops = Ops(graph)
    one = np.int32(1)
    offsets = None if decode else add_index_input(graph, names.QUERY_OFFSETS, "sequences + 1")
    cached = add_index_input(graph, names.CACHED_LENGTHS, "sequences")
    if offsets is None:
        lengths, last = None, cached
        pad: Rearrange = lambda ops, packed: ops.Unsqueeze(packed, [1])  # noqa: E731
        unpad: Rearrange = lambda ops, padded: ops.Squeeze(padded, [1])  # noqa: E731
    else:
        lengths, pad, unpad = _padding(ops, offsets)
        last = ops.Sub(ops.Add(cached, lengths), one)
    longest = ops.Add(ops.ReduceMax(last, keepdims=0), one)

    for node, index in attention_nodes(graph):
        layer, ops = layers[index], Ops(graph, node)
        inputs = [pad(ops, each) for each in node.inputs]
        attributes = {"num_heads": layer.heads, "kv_num_heads": layer.kv_heads, "scale": layer.scale}
        attributes |= {"local_window_size": layer.window or -1, "softcap": layer.softcap or 0.0}
        with add_cache(graph, node, index, "sequences", layer.kv_heads, "capacity", layer.head_size) as (past, present):
            inputs += [*past, last, longest, *([] if decode else [*[None] * 9, lengths])]
            output, *present[:] = ops.node("GroupQueryAttention", inputs, attributes, "com.microsoft", outputs=3)
        replace(node, unpad(ops, output))


def _padding(ops: Ops, offsets: ir.Value) -> tuple[ir.Value, Rearrange, Rearrange]:
    """Each sequence's new tokens, and the ways between packed [tokens, width] and [sequences, longest, width]."""
    starts, ends = ops.Slice(offsets, [0], [-1]), ops.Slice(offsets, [1], [np.iinfo(np.int64).max])
    lengths = ops.Sub(ends, starts)
    slots = ops.Range(np.int32(0), ops.ReduceMax(lengths, keepdims=0), np.int32(1))
    tokens = ops.Add(ops.Unsqueeze(starts, [1]), slots)
    own_last = ops.Unsqueeze(ops.Sub(ends, np.int32(1)), [1])
    source = ops.Min(tokens, own_last)  # padding repeats a sequence's own token, never a neighbour's
    real = ops.Transpose(ops.NonZero(ops.LessOrEqual(tokens, own_last)))
    return lengths, lambda ops, packed: ops.Gather(packed, source), lambda ops, padded: ops.GatherND(padded, real)
