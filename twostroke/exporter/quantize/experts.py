"""Rounds the banks of experts that onnxruntime's MoE nodes read, each expert for the tokens that were routed to it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from twostroke.exporter.graphs import Job
from twostroke.exporter.ops import Ops, nodes_of, replace
from twostroke.exporter.quantize import rounding
from twostroke.exporter.quantize.calibrate import Calibration
from twostroke.exporter.quantize.forms import Arrays, Matrix
from twostroke.exporter.source import TORCH_DTYPES

_FEWEST_TOKENS = 64  # an expert that saw fewer is rounded for all of the text


@dataclass(frozen=True)
class Bank:
    module: str
    gate_up: ir.TensorProtocol  # [experts, 2 * inner, width], each gate row beside its up row
    down: ir.TensorProtocol  # [experts, width, inner]
    grid: rounding.Grid


def find_banks(graph: ir.Graph, bits: int) -> list[Bank]:
    banks = {}
    for node in nodes_of(graph, "MoE", "com.microsoft"):
        gate_up = _tensor(node.inputs[2])
        down = _tensor(node.inputs[4])
        if block := next((size for size in (64, 32) if not any(x % size for x in down.shape.numpy()[1:])), None):
            grid = rounding.Grid(bits, block, signed_scales=False)
            banks[node.metadata_props["module"]] = Bank(node.metadata_props["module"], gate_up, down, grid)
    return list(banks.values())


def round_bank(bank: Bank, calibration: Calibration, job: Job) -> Arrays:
    seen, routes = (torch.cat(each[bank.module]) for each in (calibration.inputs, calibration.routes))
    parts = defaultdict(list)
    for expert, pair in enumerate(zip(bank.gate_up.numpy(), bank.down.numpy(), strict=True)):
        gate_up, down = (torch.from_numpy(each.astype(np.float32)).T.contiguous() for each in pair)
        routed = seen[(routes == expert).any(1)]
        inputs = (routed if len(routed) >= _FEWEST_TOKENS else seen).float()
        gate, up = (inputs @ gate_up).unflatten(1, (-1, 2)).unbind(2)
        for kind, matrix, given in ("gate_up", gate_up, inputs), ("down", down, torch.nn.functional.silu(gate) * up):
            rounded = rounding.round_matrix(matrix, bank.grid, given, TORCH_DTYPES[job.dtype])
            for name, array in Matrix(f"{bank.module}.{kind}", rounded, job.target, bank.down.dtype).arrays.items():
                parts[name].append(array.reshape(len(array), -1))
    return {name: np.stack(arrays) for name, arrays in parts.items()}


def substitute_bank(graph: ir.Graph, bank: Bank, stored: dict[str, ir.Value]) -> None:
    settings = {"expert_weight_bits": bank.grid.bits, "block_size": bank.grid.block}
    settings |= {"accuracy_level": 4, "weights_prepacked": 0}
    gate_up, down = (
        [stored[f"{bank.module}.{kind}.{x}"] for x in ("levels", "scales")] for kind in ("gate_up", "down")
    )
    for node in nodes_of(graph, "MoE", "com.microsoft"):
        if node.metadata_props["module"] == bank.module:
            inputs, attributes = [*node.inputs[:2], *gate_up, None, *down], {**node.attributes, **settings}
            replace(node, Ops(graph, node).node("QMoE", inputs, attributes, "com.microsoft")[0])


def _tensor(weight: ir.Value | None) -> ir.TensorProtocol:
    assert weight is not None
    assert weight.const_value is not None
    return weight.const_value
