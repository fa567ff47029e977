"""One node for a bank of experts, which reads the chosen ones as they are stored."""

import math
from typing import Any

import onnx_ir as ir

from twostroke.cpu_kernels.nodes import FLOAT_TYPES, QUANTIZED_FORMS, stored, substitute

_ACTIVATIONS = ("swiglu", "geglu", "relu2")


def fuse_experts(node: ir.Node) -> None:
    """onnxruntime's MoE or QMoE, or the function that stands for one whose activation it lacks."""
    if node.op_type not in ("MoE", "QMoE") or node.graph is None:
        return
    each = 3 if node.op_type == "QMoE" else 2  # inputs of a product: weights, any scales, and a bias
    if len(node.inputs) > 2 + 2 * each:
        return
    rows, route = node.inputs[:2]
    rest: list[ir.Value | None] = [*node.inputs[2:], None]
    gate_up = rest[:each]
    down = rest[each : 2 * each]
    biases = [bias for bias in (gate_up[-1], down[-1]) if bias is not None]
    activation = _activation(node)
    weights = _weights(node, gate_up[:-1], down[:-1])
    if activation is None or weights is None or len(biases) == 1:
        return
    inputs = [rows, route, *(_in_fp32(bias, node.graph, node) for bias in biases)]
    substitute([node], "Experts", inputs, activation | weights | {"biased": int(bool(biases))}, node.outputs)


def _activation(node: ir.Node) -> dict[str, Any] | None:
    """None unless each row has one expert, whose weight in the sum is 1."""
    settings = node.attributes
    kind = settings.get_string("activation_type")
    routing = [settings.get_int(name, 0) for name in ("k", "normalize_routing_weights", "use_sparse_mixer")]
    alternates = kind == "relu2" or settings.get_int("swiglu_fusion") == 1
    if kind not in _ACTIVATIONS or routing != [1, 1, 0] or not alternates:
        return None
    return {
        "activation": _ACTIVATIONS.index(kind),
        "alpha": settings.get_float("activation_alpha", 1.0),
        "beta": settings.get_float("activation_beta", 0.0),
        "limit": settings.get_float("swiglu_limit", math.inf),
    }


def _weights(node: ir.Node, gate_up: list[ir.Value | None], down: list[ir.Value | None]) -> dict[str, Any] | None:
    """Where the kernel finds each product's weights and any scales, and their form. None if it cannot take them."""
    found: dict[str, Any] = {"block": 0}
    tensors = []
    for product, values in ("gate_up", gate_up), ("down", down):
        for name, tensor in zip(("offset", "scales_offset"), map(stored, values), strict=False):
            if tensor is None or len(tensor.shape) != 3:
                return None
            found[f"{product}_{name}"] = tensor.offset or 0
            found[f"{product}_{name}_stride"] = tensor.nbytes // tensor.shape.numpy()[0]
            tensors.append(tensor)
    floats = tensors[-1]  # the last product's weights, or their scales
    experts, width, inner = floats.shape.numpy()
    if node.op_type == "QMoE":
        found["bits"] = node.attributes.get_int("expert_weight_bits")
        found["block"] = node.attributes.get_int("block_size")
        is_plain = node.attributes.get_int("weights_prepacked") == 0 and node.attributes.get_int("accuracy_level") == 4
        if (found["bits"], found["block"]) not in QUANTIZED_FORMS or not is_plain:
            return None
        inner *= found["block"]
    if floats.dtype not in FLOAT_TYPES or width % 16 or inner % 16:
        return None
    return found | {"type": int(floats.dtype), "experts": experts, "width": width, "inner": inner}


def _in_fp32(bias: ir.Value, graph: ir.Graph, reader: ir.Node) -> ir.Value:
    if bias.dtype == ir.DataType.FLOAT:
        return bias
    wide = ir.val(f"{reader.outputs[0].name}.{bias.name}.fp32", ir.DataType.FLOAT)
    graph.insert_before(reader, ir.node("Cast", [bias], {"to": ir.DataType.FLOAT}, outputs=[wide]))
    return wide
