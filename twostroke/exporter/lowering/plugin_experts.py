"""A bank of experts for TensorRT: the plugin's node, for prefill and decode alike.

The opaque node takes hidden [tokens, width], chosen [tokens, k], gate_up [experts, 2 * inner, width] and
down [experts, width, inner]. Once quantized, it has the attributes `bits` and `block`, and their scales as well.
"""

import math

import numpy as np
import onnx_ir as ir

from twostroke.errors import UnsupportedModelError
from twostroke.exporter.experts import OPAQUE_EXPERTS
from twostroke.exporter.lowering.paged_attention import definition
from twostroke.exporter.ops import Ops, dims, nodes_of, replace

_SWIGLU = {"activation": 0, "alpha": 1.0, "beta": 0.0, "limit": 0.0}
_MOST_EXPERTS = 4096
_MOST_ELEMENTS = 2**31 - 1  # in one of TensorRT's tensors


def definitions() -> list[ir.Function]:
    return [definition("experts"), definition("expert_product")]


def lower(model: ir.Model) -> None:
    graph = model.graph
    nodes = nodes_of(graph, OPAQUE_EXPERTS, "twostroke")
    if nodes:
        for function in definitions():
            model.functions[function.identifier()] = function
    for node in nodes:
        hidden, chosen, gate_up, down, *scales = node.inputs
        _check_sizes(dims(gate_up), width=dims(down)[1])
        ops = Ops(graph, node)
        typed = scales[0] if scales else down
        assert typed is not None
        assert typed.dtype is not None
        absent = [np.zeros(1, typed.dtype.numpy())] * 2  # a plugin's inputs are known by their positions alone
        inputs = [hidden, ops.Cast(chosen, to=ir.DataType.INT32), gate_up, down, *(scales or absent), *absent]
        attributes = {name: node.attributes.get_int(name, 0) for name in ("bits", "block")}
        fields = {**attributes, "biased": 0, **_SWIGLU, "plugin_namespace": "twostroke", "plugin_version": "1"}
        replace(node, ops.node("TwostrokeExperts", inputs, fields, "twostroke")[0])


def pack_levels(levels: np.ndarray, bits: int) -> np.ndarray:
    """Signed levels, along the last axis, in int32 words as the node takes them.

    TensorRT gives 8-bit and 4-bit constants a meaning of its own, and not every version lets a plugin read them.
    """
    per_word = 32 // bits
    unsigned = levels.astype(np.uint32) & (2**bits - 1)
    words = np.zeros((*levels.shape[:-1], levels.shape[-1] // per_word), np.uint32)
    for index in range(per_word):
        words |= unsigned[..., index::per_word] << (16 * (index % 2) + bits * (index // 2))
    return words.view(np.int32)


def _check_sizes(gate_up_shape: list[int], width: int) -> None:
    experts = gate_up_shape[0]
    inner = gate_up_shape[1] // 2
    if width % 8 or inner % 8:
        raise UnsupportedModelError(
            f"its experts' sizes are {width} and {inner}, and the tensorrt target takes multiples of 8"
        )
    if experts > _MOST_EXPERTS:
        raise UnsupportedModelError(f"it has {experts:,} experts, and the tensorrt target takes {_MOST_EXPERTS:,}")
    if math.prod(gate_up_shape) > _MOST_ELEMENTS:
        raise UnsupportedModelError(
            f"one layer's experts have {math.prod(gate_up_shape):,} gate and up weights, and TensorRT takes "
            f"{_MOST_ELEMENTS:,} in a tensor"
        )
