"""Attention for TensorRT: the plugin's node, over packed tokens and a paged cache."""

from importlib import resources

import onnx.parser
import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer, StateTensor
from twostroke.exporter.lowering.cache_io import (
    add_index_input,
    add_state_input,
    add_state_outputs,
    attention_nodes,
    state_of,
)
from twostroke.exporter.ops import Ops, replace

_TABLES = {False: names.PAGE_TABLE, True: names.WINDOW_PAGE_TABLE}  # by whether the layer's cache has a window


def definition(name: str = "paged_attention") -> ir.Function:
    """The op in standard ONNX: its specification, and what runs where the plugin is absent."""
    text = resources.files(__package__).joinpath(f"{name}.onnxtxt").read_text(encoding="utf-8")
    return ir.serde.deserialize_function(onnx.parser.parse_function(text))


def lower(
    model: ir.Model, layers: tuple[AttentionLayer, ...], state: tuple[StateTensor, ...], page_size: int, decode: bool
) -> None:
    if not layers:
        return
    graph, function = model.graph, definition()
    model.functions[function.identifier()] = function
    offsets = None if decode else add_index_input(graph, names.QUERY_OFFSETS, "sequences + 1")
    cached = add_index_input(graph, names.CACHED_LENGTHS, "sequences")
    if offsets is None:
        ops = Ops(graph)
        offsets = ops.Cast(ops.Range(0, ops.Add(ops.Squeeze(ops.Shape(cached)), 1), 1), to=ir.DataType.INT32)

    caches = [(node, index, state_of(state, index)) for node, index in attention_nodes(graph)]
    windowed = {cache[0].window is not None for _, _, cache in caches}
    tables = {
        kind: add_index_input(graph, _TABLES[kind], "sequences", "pages_per_sequence") for kind in sorted(windowed)
    }
    for node, index, cache in caches:
        has_window = cache[0].window is not None
        pool = "window_pages" if has_window else "pages"
        past = [add_state_input(graph, tensor, tensor.paged_shape(pool, page_size)) for tensor in cache]
        present = replace_with_plugin(graph, node, layers[index], [offsets, *past, cached, tables[has_window]])
        add_state_outputs(graph, cache, past, present)


def replace_with_plugin(graph: ir.Graph, node: ir.Node, layer: AttentionLayer, rest: list[ir.Value]) -> list[ir.Value]:
    """`rest` is the inputs after Q, K and V. Returns the present keys and values, if they hold a cache."""
    ops, heads, cached = Ops(graph, node), (layer.heads, layer.kv_heads, layer.kv_heads), len(rest) > 1
    inputs = [ops.Reshape(each, [-1, n, layer.head_size]) for each, n in zip(node.inputs, heads, strict=True)]
    fields = {"scale": layer.scale, "window": layer.window or 0, "softcap": layer.softcap or 0.0}
    fields |= {"causal": int(layer.causal), "cached": int(cached)}
    attributes = {**fields, "plugin_namespace": "twostroke", "plugin_version": "1"}
    output, *present = ops.node("TwostrokeAttention", [*inputs, *rest], attributes, "twostroke", outputs=1 + 2 * cached)
    replace(node, ops.Reshape(output, [-1, layer.heads * layer.head_size]))
    return present
