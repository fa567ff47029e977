"""A bank of SwiGLU experts for onnxruntime.

The node takes hidden [tokens, width], chosen [tokens, k], gate_up [experts, 2 * inner, width] and
down [experts, width, inner], and gives each chosen expert's output: [tokens, k, width].
"""

import numpy as np
import onnx_ir as ir

from twostroke.exporter.experts import OPAQUE_EXPERTS
from twostroke.exporter.ops import Ops, dims, nodes_of, replace
from twostroke.exporter.weights import derive, reader


def lower_fused(graph: ir.Graph) -> None:
    """onnxruntime's MoE kernel. The model has routed already, so each (token, expert) is a row with one choice."""
    for node in nodes_of(graph, OPAQUE_EXPERTS, "twostroke"):
        hidden, chosen, gate_up, down = node.inputs
        assert gate_up is not None
        ops, (experts, _, width), k = Ops(graph, node), dims(gate_up), dims(chosen)[1]
        rows = ops.Reshape(ops.Expand(ops.Unsqueeze(hidden, [1]), [1, k, 1]), [-1, width])
        route = ops.Cast(ops.Equal(ops.Reshape(chosen, [-1, 1]), np.arange(experts)), to=gate_up.dtype)
        attributes = {"k": 1, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}
        attributes |= {"activation_alpha": 1.0, "activation_beta": 0.0}
        inputs = [rows, route, _interleaved(graph, gate_up), None, down]
        replace(node, ops.Reshape(ops.node("MoE", inputs, attributes, "com.microsoft")[0], [-1, k, width]))


def _interleaved(graph: ir.Graph, gate_up: ir.Value) -> ir.Value:
    """Each gate row beside its up row, as the kernel reads them."""
    name, shape, read = f"{gate_up.name}.interleaved", dims(gate_up), reader(gate_up)
    if name in graph.initializers:
        return graph.initializers[name]
    return derive(
        graph, name, gate_up, shape, lambda: read().reshape(shape[0], 2, -1, shape[2]).swapaxes(1, 2).reshape(shape)
    )
