"""Rounds the banks of experts, each expert for the tokens that were routed to it."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch

from twostroke.exporter.banks.activation import INTERLEAVED, halves
from twostroke.exporter.experts import OPAQUE_EXPERTS
from twostroke.exporter.graphs import Job
from twostroke.exporter.lowering.plugin_experts import pack_levels
from twostroke.exporter.lowering.stacked_experts import Stacked, stacked_banks
from twostroke.exporter.ops import Ops, replace
from twostroke.exporter.quantize import rounding
from twostroke.exporter.quantize.calibrate import Calibration
from twostroke.exporter.quantize.forms import Arrays, Matrix
from twostroke.exporter.quantize.problem import Problem
from twostroke.exporter.quantize.scratch import read_weight
from twostroke.exporter.source import TORCH_DTYPES

_FEWEST_TOKENS = 64  # an expert that saw fewer is rounded for all of the text


@dataclass(frozen=True)
class Roundable:
    module: str
    bank: Stacked
    grid: rounding.Grid

    @property
    def unrounded_bytes(self) -> int:
        return sum(each.const_value.nbytes for each in (self.bank.gate_up, self.bank.down) if each.const_value)


def find_banks(graph: ir.Graph, bits: int, job: Job) -> list[Roundable]:
    found = {}
    for bank in stacked_banks(graph):
        module = bank.node.metadata_props["module"]
        blocks = [size for size in (64, 32) if bank.width % size == 0 and bank.inner % size == 0]
        if blocks:
            grid = rounding.Grid(bits, blocks[0], signed_scales=not job.target.fused_operators)
            found[module] = Roundable(module, bank, grid)
    return list(found.values())


def round_bank(roundable: Roundable, calibration: Calibration, job: Job, device: torch.device) -> Arrays:
    """Biases stay as they are."""
    bank = roundable.bank
    seen = calibration.read_inputs(roundable.module)
    routes = calibration.routes[roundable.module]
    gate_ups = _read(bank.gate_up)
    downs = _read(bank.down)
    biases = None if bank.gate_up_bias is None else _read(bank.gate_up_bias)
    parts = defaultdict(list)
    for expert in range(bank.experts):
        gate_up = gate_ups[expert].T
        down = downs[expert].T
        routed = seen[(routes == expert).any(1)]
        inputs = (routed if len(routed) >= _FEWEST_TOKENS else seen).to(device).float()
        sums = inputs @ gate_up.to(device).float()
        if biases is not None:
            sums += biases[expert].to(device)
        for kind, matrix, given in ("gate_up", gate_up, inputs), ("down", down, _activated(sums, bank, job)):
            rounded = Problem(matrix, given, TORCH_DTYPES[job.dtype], device).round(roundable.grid)
            for name, array in _stored_form(f"{roundable.module}.{kind}", rounded, bank.dtype, job).items():
                parts[name].append(array.reshape(len(array), -1))
    return {name: np.stack(arrays) for name, arrays in parts.items()}


def substitute_bank(graph: ir.Graph, roundable: Roundable, stored: dict[str, ir.Value]) -> None:
    levels = [stored[f"{roundable.module}.{kind}.levels"] for kind in ("gate_up", "down")]
    scales = [stored[f"{roundable.module}.{kind}.scales"] for kind in ("gate_up", "down")]
    for bank in stacked_banks(graph):
        if bank.node.metadata_props["module"] == roundable.module:
            inputs = [bank.hidden, bank.chosen, *levels, bank.gate_up_bias, bank.down_bias, *scales]
            attributes = {**bank.node.attributes, "bits": roundable.grid.bits, "block": roundable.grid.block}
            replace(bank.node, Ops(graph, bank.node).node(OPAQUE_EXPERTS, inputs, attributes, "twostroke")[0])


def _read(weight: ir.Value) -> torch.Tensor:
    assert weight.const_value is not None
    return read_weight(weight.const_value)


def _activated(sums: torch.Tensor, bank: Stacked, job: Job) -> torch.Tensor:
    if not bank.activation.is_gated:
        return bank.activation(None, sums)
    gate, up = INTERLEAVED if job.target.fused_operators else halves(bank.inner)
    return bank.activation(sums[:, gate], sums[:, up])


def _stored_form(name: str, rounded: rounding.Rounded, dtype: ir.DataType, job: Job) -> Arrays:
    """One expert's levels and scales, each with a row for each output."""
    if job.target.fused_operators:
        return Matrix(name, rounded, job.target, dtype).arrays
    return {
        f"{name}.levels": pack_levels(rounded.levels.numpy().T, rounded.grid.bits),
        f"{name}.scales": np.ascontiguousarray(rounded.scales.numpy().T, dtype.numpy()),
    }
