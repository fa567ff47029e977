"""Attention over packed sequences that have no cache."""

import numpy as np
import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer
from twostroke.bundle.targets import ON_THE_HOST, PLACEMENT_KEY, Target
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.attention import Operands
from twostroke.exporter.lowering import paged_attention
from twostroke.exporter.lowering.cache_io import attention_nodes
from twostroke.exporter.lowering.dense_attention import Padding, group_query_attention
from twostroke.exporter.lowering.two_sided_window import WindowBiases
from twostroke.exporter.ops import Ops, replace


def check_operators(layers: tuple[AttentionLayer, ...], target: Target) -> None:
    for layer in layers:
        is_plain = layer.kv_heads == layer.heads and not layer.softcap and not layer.sinks
        if target.fused_operators and not layer.causal and not is_plain:
            raise UnsupportedModelError(
                "only the tensorrt target has sinks, groups or a softcap in attention that is not causal"
            )


def lower(model: ir.Model, layers: tuple[AttentionLayer, ...], target: Target) -> None:
    check_operators(layers, target)
    graph = model.graph
    (offsets,) = (value for value in graph.inputs if value.name == names.QUERY_OFFSETS)
    if not target.fused_operators:
        paged_attention.add_definitions(model, "packed_attention", layers)
        for node, index in attention_nodes(graph):
            paged_attention.replace_with_plugin(graph, node, layers[index], [offsets])
        return

    padding = Padding(Ops(graph), offsets)
    biases = WindowBiases()
    for node, index in attention_nodes(graph):
        layer = layers[index]
        ops = Ops(graph, node)
        operands = Operands.of(node, layer)
        heads = [padding.pad(ops, each) for each in operands.heads]
        if layer.causal:  # the padding is on the right, where no real token looks
            longest = ops.ReduceMax(padding.lengths, keepdims=0)
            last = ops.Sub(padding.lengths, np.int32(1))
            lengths = {"seqlens_k": last, "total_sequence_length": longest}
            output = group_query_attention(ops, layer, heads, operands.sinks, lengths)[0]
        else:
            # The default filter value, -10000, is within reach of real scores.
            attributes = {"num_heads": layer.heads, "scale": layer.scale, "mask_filter_value": -3e38}
            masks = [padding.lengths, *biases.for_layer(ops, layer, heads[0], node.outputs[0].dtype)]
            output = ops.node("MultiHeadAttention", [*heads, None, *masks], attributes, "com.microsoft")[0]
        replace(node, padding.unpad(ops, output))
    if target.on_gpu:
        _keep_on_the_host(graph, offsets)


def _keep_on_the_host(graph: ir.Graph, offsets: ir.Value) -> None:
    """Marks what is computed from the offsets alone. It decides shapes, so the host would have to wait for the GPU."""
    graph.sort()
    on_the_host = {offsets}
    for node in graph:
        variables = {
            value for value in node.inputs if value is not None and ir.convenience.get_const_tensor(value) is None
        }
        if variables and variables <= on_the_host:
            node.metadata_props[PLACEMENT_KEY] = ON_THE_HOST
            on_the_host.update(node.outputs)
