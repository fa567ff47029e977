"""Banks of experts, from the traced node to each target's."""

import numpy as np
import onnx_ir as ir

from twostroke.bundle.targets import Target
from twostroke.exporter.experts import OPAQUE_EXPERTS
from twostroke.exporter.lowering import plugin_experts
from twostroke.exporter.lowering.stacked_experts import Stacked, stacked_banks
from twostroke.exporter.ops import Ops, dims, inputs_of, nodes_of, replace
from twostroke.exporter.weights import rearrange

_ACTIVATIONS = {"swish": "swiglu", "gelu_tanh": "geglu", "relu2": "relu2"}


def stack_weights(graph: ir.Graph, target: Target) -> None:
    """Makes one tensor of the gate's weights and the up projection's. onnxruntime wants their rows to alternate."""
    axis = 2 if target.fused_operators else 1
    for node in nodes_of(graph, OPAQUE_EXPERTS, "twostroke"):
        hidden, chosen, gate, up, down, gate_bias, up_bias, down_bias = inputs_of(node, 8)
        gate_up = _stacked(graph, gate, up, axis)
        gate_up_bias = _stacked(graph, gate_bias, up_bias, axis)
        inputs = [hidden, chosen, gate_up, down, gate_up_bias, down_bias]
        replace(node, Ops(graph, node).node(OPAQUE_EXPERTS, inputs, dict(node.attributes), "twostroke")[0])


def lower(model: ir.Model, target: Target) -> None:
    if not target.fused_operators:
        plugin_experts.lower(model)
        return
    for bank in stacked_banks(model.graph):
        replace(bank.node, _as_onnxruntimes(Ops(model.graph, bank.node), bank))


def _stacked(graph: ir.Graph, gate: ir.Value | None, up: ir.Value | None, axis: int) -> ir.Value | None:
    if gate is None or up is None:
        return up
    name = f"{gate.name}_up"
    if name in graph.initializers:
        return graph.initializers[name]
    experts, inner, *rest = dims(up)
    shape = [experts, 2 * inner, *rest]
    return rearrange(graph, name, [gate, up], shape, lambda *arrays: np.stack(arrays, axis).reshape(shape))


def _as_onnxruntimes(ops: Ops, bank: Stacked) -> ir.Value:
    """MoE, or QMoE. The model has routed already, so each choice of each token is a row with one expert."""
    choices = dims(bank.chosen)[1]
    rows = ops.Reshape(ops.Expand(ops.Unsqueeze(bank.hidden, [1]), [1, choices, 1]), [-1, bank.width])
    is_chosen = ops.Equal(ops.Reshape(bank.chosen, [-1, 1]), np.arange(bank.experts))
    route = ops.Cast(is_chosen, to=bank.dtype)

    activation = bank.activation
    attributes: dict[str, object] = {"k": 1, "normalize_routing_weights": 1, "swiglu_fusion": int(activation.is_gated)}
    attributes["activation_type"] = _ACTIVATIONS[activation.kind]
    attributes |= {"activation_alpha": activation.alpha, "activation_beta": activation.beta}
    if activation.limit:
        attributes["swiglu_limit"] = activation.limit
    if bank.bits:
        attributes |= {"expert_weight_bits": bank.bits, "block_size": bank.block}
        attributes |= {"accuracy_level": 4, "weights_prepacked": 0}
        weights = [bank.gate_up, bank.gate_up_scales, bank.gate_up_bias, bank.down, bank.down_scales, bank.down_bias]
    else:
        weights = [bank.gate_up, bank.gate_up_bias, bank.down, bank.down_bias]
    (outputs,) = ops.node("QMoE" if bank.bits else "MoE", [rows, route, *weights], attributes, "com.microsoft")
    return ops.Reshape(outputs, [-1, choices, bank.width])
