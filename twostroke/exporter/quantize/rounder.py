"""Rounds a trace's weights one after another, each for its calibration inputs."""

from functools import partial

import onnx_ir as ir
import torch

from twostroke.exporter.graphs import Job
from twostroke.exporter.quantize.calibrate import Calibration
from twostroke.exporter.quantize.device import Devices
from twostroke.exporter.quantize.experts import Roundable, round_bank
from twostroke.exporter.quantize.forms import Arrays, Matrix, grid_for
from twostroke.exporter.quantize.matrices import Weight
from twostroke.exporter.quantize.problem import Problem
from twostroke.exporter.quantize.rounding import Rounded
from twostroke.exporter.quantize.scratch import Scratch, Stored, to_numpy, to_torch
from twostroke.exporter.source import TORCH_DTYPES


class Rounder:
    """Has one matrix and its inputs in memory at a time. What it has rounded waits on disk."""

    def __init__(self, calibration: Calibration, job: Job) -> None:
        self.stored: dict[str, ir.Value] = {}
        self.stored_bytes = 0
        self._calibration = calibration
        self._job = job
        self._dtype = TORCH_DTYPES[job.dtype]
        self._devices = Devices(job.progress)
        self._scratch = Scratch(job.folder)
        self._searched: dict[str, Stored] = {}  # scales at 4 bits, by weight

    def losses_at_4_bits(self, weights: list[Weight]) -> dict[str, float]:
        """Of the products that may take 4 bits: a second-order estimate, if each alone were rounded to the nearest."""
        gradients = self._calibration.weights
        candidates = []
        for weight in weights:
            can_look_up = not weight.is_table or self._job.target.fused_operators
            has_gradients = weight.modules and set(weight.modules) <= gradients.keys()
            if can_look_up and has_gradients and grid_for(self._job.target, 4, weight.width):
                candidates.append(weight)
        losses = {}
        title = "measuring which matrices need 8 bits"
        for weight in self._job.progress.track(title, candidates, lambda each: each.tensor.size):
            scales, errors = self._devices.run(partial(self._search, weight))
            self._searched[weight.name] = self._scratch.put(scales.numpy())
            losses[weight.name] = 0.5 * float(errors @ torch.cat([gradients[each] for each in weight.modules]))
        return losses

    def round(self, weight: Weight) -> Matrix:
        rounded, exact = self._devices.run(partial(self._round, weight))
        form = Matrix(weight.name, rounded, self._job.target, weight.dtype)
        self._store(form.arrays)
        form.arrays.clear()  # its nodes need only their names
        self._store({f"{weight.name}.{name}": to_numpy(vector.to(self._dtype)) for name, vector in exact.items()})
        return form

    def round_bank(self, bank: Roundable) -> None:
        self._store(self._devices.run(partial(round_bank, bank, self._calibration, self._job)))

    def _search(self, weight: Weight, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        problem, _ = self._problem(weight, device)
        return problem.search(weight.grid(self._job.target, 4))

    def _round(self, weight: Weight, device: torch.device) -> tuple[Rounded, dict[str, torch.Tensor]]:
        problem, exact = self._problem(weight, device)
        scales = to_torch(self._searched[weight.name].read()) if weight.bits == 4 else None
        return problem.round(weight.grid(self._job.target, weight.bits), scales), exact

    def _problem(self, weight: Weight, device: torch.device) -> tuple[Problem, dict[str, torch.Tensor]]:
        """Also returns the exact vectors that go with the rounded matrix."""
        if not weight.modules:
            return Problem(weight.matrix(), None, self._dtype, device), {}
        problem = Problem(weight.matrix(), self._calibration.read_inputs(weight.modules[0]), self._dtype, device)
        exact = {}
        if weight.is_head:  # its input has a few huge, nearly constant features. Their means go into an exact bias.
            exact["mean"], exact["bias"] = problem.centre()
        exact["shrink"] = problem.balance()
        return problem, exact

    def _store(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            self.stored[name] = self._scratch.put(array).initializer(name)
            self.stored_bytes += array.nbytes
