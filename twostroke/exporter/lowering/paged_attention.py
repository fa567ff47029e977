"""Attention for TensorRT: the plugin's node, over packed tokens and a paged cache."""

from collections.abc import Mapping, Sequence
from importlib import resources

import onnx.parser
import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer, StateTensor
from twostroke.exporter.attention import Operands
from twostroke.exporter.lowering.cache_io import (
    add_index_input,
    add_state_input,
    add_state_outputs,
    attention_nodes,
    state_of,
)
from twostroke.exporter.ops import Ops, nodes_of, replace

_TABLES = {False: names.PAGE_TABLE, True: names.WINDOW_PAGE_TABLE}  # by whether the layer's cache has a window
_OP_TYPES = {False: "TwostrokeAttention", True: "TwostrokeSinkAttention"}  # by whether the layer has sinks


def definition(name: str = "paged_attention") -> ir.Function:
    """The op in standard ONNX: its specification, and what runs where the plugin is absent."""
    text = resources.files(__package__).joinpath(f"{name}.onnxtxt").read_text(encoding="utf-8")
    return ir.serde.deserialize_function(onnx.parser.parse_function(text))


def add_plugin(
    ops: Ops, op_type: str, inputs: Sequence[object], fields: Mapping[str, object], outputs: int = 1
) -> list[ir.Value]:
    attributes = {**fields, "plugin_namespace": "twostroke", "plugin_version": "1"}
    return ops.node(op_type, inputs, attributes, "twostroke", outputs)


def with_sinks(function: ir.Function) -> ir.Function:
    """Makes a definition of attention that of the op with one more input, `sinks`: [heads].

    A head's sink is one more score in each of its softmaxes, neither scaled nor capped, whose weight is dropped.
    """
    function.name = _OP_TYPES[True]
    sinks = ir.Value(name="sinks")
    function.inputs.append(sinks)
    ops = Ops(function.graph)
    (softmax,) = nodes_of(function.graph, "Softmax")
    scores = softmax.inputs[0]  # [..., kv_heads, group, queries, keys]
    head_shape = ops.Concat(ops.Shape(scores, start=-4, end=-2), [1, 1], axis=0)
    by_head = ops.Reshape(ops.Cast(sinks, to=ir.DataType.FLOAT), head_shape)
    column = ops.Expand(by_head, ops.Concat(ops.Shape(scores, end=-1), [1], axis=0))
    weights = ops.Softmax(ops.Concat(scores, column, axis=-1), axis=-1)
    replace(softmax, ops.Slice(weights, [0], [-1], [-1]))
    function.sort()
    return function


def add_definitions(model: ir.Model, name: str, layers: tuple[AttentionLayer, ...]) -> None:
    """Of the ops that these layers become."""
    for has_sinks in sorted({layer.sinks for layer in layers}):
        function = with_sinks(definition(name)) if has_sinks else definition(name)
        model.functions[function.identifier()] = function


def lower(
    model: ir.Model, layers: tuple[AttentionLayer, ...], state: tuple[StateTensor, ...], page_size: int, decode: bool
) -> None:
    if not layers:
        return
    graph = model.graph
    add_definitions(model, "paged_attention", layers)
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
    """`rest` goes between V and the sinks, if any. Returns the present keys and values, if it holds a cache."""
    ops = Ops(graph, node)
    heads = (layer.heads, layer.kv_heads, layer.kv_heads)
    cached = len(rest) > 1
    operands = Operands.of(node, layer)
    assert not operands.angles, "the plugin has no RoPE"
    by_head = [ops.Reshape(each, [-1, n, layer.head_size]) for each, n in zip(operands.heads, heads, strict=True)]
    inputs = [*by_head, *rest, *operands.sinks]
    fields = {
        "scale": layer.scale,
        "window": layer.window or 0,
        "softcap": layer.softcap or 0.0,
        "causal": int(layer.causal),
        "cached": int(cached),
    }
    output, *present = add_plugin(ops, _OP_TYPES[layer.sinks], inputs, fields, outputs=3 if cached else 1)
    replace(node, ops.Reshape(output, [-1, layer.heads * layer.head_size]))
    return present
