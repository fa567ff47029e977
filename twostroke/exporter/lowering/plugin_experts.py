"""A bank of experts for TensorRT: the plugin's node, for prefill and decode alike."""

import math

import numpy as np
import onnx_ir as ir

from twostroke.errors import UnsupportedModelError
from twostroke.exporter.lowering.paged_attention import add_plugin, definition
from twostroke.exporter.lowering.stacked_experts import Stacked, stacked_banks
from twostroke.exporter.ops import Ops, dims, replace

_ACTIVATIONS = {"swish": 0, "gelu_tanh": 1, "relu2": 2}
_MOST_EXPERTS = 4096
_MOST_ELEMENTS = 2**31 - 1  # in one of TensorRT's tensors


def definitions() -> list[ir.Function]:
    return [definition("experts"), definition("expert_product")]


def lower(model: ir.Model) -> None:
    banks = stacked_banks(model.graph)
    if banks:
        for function in definitions():
            model.functions[function.identifier()] = function
    for bank in banks:
        _check_sizes(bank)
        ops = Ops(model.graph, bank.node)
        inputs: list[object] = [bank.hidden, ops.Cast(bank.chosen, to=ir.DataType.INT32), bank.gate_up, bank.down]
        absent = np.zeros(1, bank.dtype.numpy())  # a plugin's inputs are known by their positions alone
        for optional in bank.gate_up_scales, bank.down_scales, bank.gate_up_bias, bank.down_bias:
            inputs.append(optional or absent)
        activation = bank.activation
        fields = {
            "bits": bank.bits,
            "block": bank.block,
            "biased": int(bank.down_bias is not None),
            "activation": _ACTIVATIONS[activation.kind],
            "alpha": activation.alpha,
            "beta": activation.beta,
            "limit": activation.limit,
        }
        replace(bank.node, add_plugin(ops, "TwostrokeExperts", inputs, fields)[0])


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


def _check_sizes(bank: Stacked) -> None:
    gate_up_shape = dims(bank.gate_up)
    if bank.width % 8 or bank.inner % 8:
        raise UnsupportedModelError(
            f"its experts' sizes are {bank.width} and {bank.inner}, and the tensorrt target takes multiples of 8"
        )
    if bank.experts > _MOST_EXPERTS:
        raise UnsupportedModelError(f"it has {bank.experts:,} experts, and the tensorrt target takes {_MOST_EXPERTS:,}")
    if math.prod(gate_up_shape) > _MOST_ELEMENTS:
        raise UnsupportedModelError(
            f"one layer's experts have {math.prod(gate_up_shape):,} gate and up weights, and TensorRT takes "
            f"{_MOST_ELEMENTS:,} in a tensor"
        )
