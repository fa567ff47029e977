"""Rounds the banks of experts, each expert for the tokens that were routed to it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from twostroke.exporter.experts import OPAQUE_EXPERTS
from twostroke.exporter.graphs import Job
from twostroke.exporter.lowering.plugin_experts import pack_levels
from twostroke.exporter.ops import Ops, nodes_of, replace
from twostroke.exporter.quantize import rounding
from twostroke.exporter.quantize.calibrate import Calibration
from twostroke.exporter.quantize.forms import Arrays, Matrix
from twostroke.exporter.source import TORCH_DTYPES

_FEWEST_TOKENS = 64  # an expert that saw fewer is rounded for all of the text


@dataclass(frozen=True)
class Bank:
    module: str
    gate_up: ir.TensorProtocol  # [experts, 2 * inner, width]
    down: ir.TensorProtocol  # [experts, width, inner]
    grid: rounding.Grid
    is_fused: bool  # onnxruntime's MoE has each gate row beside its up row. Our plugin has the gate's rows first.


def find_banks(graph: ir.Graph, bits: int) -> list[Bank]:
    banks = {}
    for node in _bank_nodes(graph):
        is_fused = node.op_type == "MoE"
        gate_up = _tensor(node.inputs[2])
        down = _tensor(node.inputs[4 if is_fused else 3])
        if block := next((size for size in (64, 32) if not any(x % size for x in down.shape.numpy()[1:])), None):
            grid = rounding.Grid(bits, block, signed_scales=not is_fused)
            banks[node.metadata_props["module"]] = Bank(node.metadata_props["module"], gate_up, down, grid, is_fused)
    return list(banks.values())


def round_bank(bank: Bank, calibration: Calibration, job: Job) -> Arrays:
    seen, routes = (torch.cat(each[bank.module]) for each in (calibration.inputs, calibration.routes))
    parts = defaultdict(list)
    for expert, pair in enumerate(zip(bank.gate_up.numpy(), bank.down.numpy(), strict=True)):
        gate_up, down = (torch.from_numpy(each.astype(np.float32)).T.contiguous() for each in pair)
        routed = seen[(routes == expert).any(1)]
        inputs = (routed if len(routed) >= _FEWEST_TOKENS else seen).float()
        both = inputs @ gate_up
        gate, up = both.unflatten(1, (-1, 2)).unbind(2) if bank.is_fused else both.chunk(2, dim=1)
        for kind, matrix, given in ("gate_up", gate_up, inputs), ("down", down, torch.nn.functional.silu(gate) * up):
            rounded = rounding.round_matrix(matrix, bank.grid, given, TORCH_DTYPES[job.dtype])
            for name, array in _stored_form(f"{bank.module}.{kind}", rounded, bank, job).items():
                parts[name].append(array.reshape(len(array), -1))
    return {name: np.stack(arrays) for name, arrays in parts.items()}


def substitute_bank(graph: ir.Graph, bank: Bank, stored: dict[str, ir.Value]) -> None:
    gate_up, down, gate_up_scales, down_scales = (
        stored[f"{bank.module}.{kind}.{part}"] for part in ("levels", "scales") for kind in ("gate_up", "down")
    )
    for node in _bank_nodes(graph):
        if node.metadata_props["module"] != bank.module:
            continue
        ops = Ops(graph, node)
        if bank.is_fused:
            settings = {"expert_weight_bits": bank.grid.bits, "block_size": bank.grid.block}
            settings |= {"accuracy_level": 4, "weights_prepacked": 0}
            inputs = [*node.inputs[:2], gate_up, gate_up_scales, None, down, down_scales]
            (output,) = ops.node("QMoE", inputs, {**node.attributes, **settings}, "com.microsoft")
        else:
            settings = {"bits": bank.grid.bits, "block": bank.grid.block}
            inputs = [*node.inputs[:2], gate_up, down, gate_up_scales, down_scales]
            (output,) = ops.node(OPAQUE_EXPERTS, inputs, settings, "twostroke")
        replace(node, output)


def _bank_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [*nodes_of(graph, "MoE", "com.microsoft"), *nodes_of(graph, OPAQUE_EXPERTS, "twostroke")]


def _stored_form(name: str, rounded: rounding.Rounded, bank: Bank, job: Job) -> Arrays:
    """One expert's levels and scales, each with a row for each output."""
    if bank.is_fused:
        return Matrix(name, rounded, job.target, bank.down.dtype).arrays
    return {
        f"{name}.levels": pack_levels(rounded.levels.numpy().T, bank.grid.bits),
        f"{name}.scales": np.ascontiguousarray(rounded.scales.numpy().T, bank.down.dtype.numpy()),
    }


def _tensor(weight: ir.Value | None) -> ir.TensorProtocol:
    assert weight is not None
    assert weight.const_value is not None
    return weight.const_value
