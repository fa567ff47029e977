"""Records what the layers that may be rounded are given, and the gradients of what they give."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from twostroke.exporter.banks.calls import count_experts, is_bank, routed_rows
from twostroke.exporter.quantize.feedback import sum_of_squares
from twostroke.exporter.quantize.scratch import Scratch, Stored, to_numpy


class Recorder:
    def __init__(self, model: torch.nn.Module, scratch: Scratch) -> None:
        self.inputs: dict[str, list[Stored]] = defaultdict(list)
        self.routes: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.squared_gradients: dict[str, torch.Tensor] = {}  # [outputs], summed over the tokens
        self._scratch = scratch
        self._is_recording = False
        self._last: tuple[torch.Tensor, Stored] | None = None
        experts = {count_experts(module) for module in model.modules() if is_bank(module)}
        for name, module in model.named_modules():
            is_router = getattr(module, "out_features", None) in experts  # its small errors would change the route
            if is_bank(module):
                module.register_forward_pre_hook(partial(self._record_bank, name))
            elif isinstance(module, torch.nn.Linear | Conv1D) and not is_router:
                module.register_forward_hook(partial(self._record, name))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the forward pass only: the backward pass runs each layer again."""
        self._is_recording = True
        yield
        self._is_recording = False
        self._last = None

    def _record(self, name: str, _module: torch.nn.Module, given: tuple[torch.Tensor, ...], output: Any) -> None:
        if not self._is_recording or isinstance(output, tuple):  # such a layer is more than a product, as a router is
            return
        self.inputs[name].append(self._store(given[0].flatten(0, -2)))
        if output.requires_grad:
            output.register_hook(partial(self._add_gradient, name))

    def _record_bank(self, name: str, bank: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        if self._is_recording:
            rows, chosen = routed_rows(bank, given)
            self.inputs[name].append(self._store(rows))
            self.routes[name].append(chosen.cpu())

    def _store(self, rows: torch.Tensor) -> Stored:
        """Layers that read the same rows, as Q, K and V do, share one copy."""
        rows = rows.detach().bfloat16().cpu()
        if self._last is None or not torch.equal(rows, self._last[0]):
            self._last = rows, self._scratch.put(to_numpy(rows))
        return self._last[1]

    def _add_gradient(self, name: str, gradient: torch.Tensor) -> None:
        squares = sum_of_squares(gradient.flatten(0, -2)).cpu()
        self.squared_gradients[name] = squares + self.squared_gradients.get(name, 0)


def least_bytes_per_token(model: torch.nn.Module, exported: list[torch.nn.Parameter]) -> int:
    """Of the disk that a Recorder takes. Sibling layers of one width may all read the same rows."""
    used = {id(weight) for weight in exported}
    total = 0
    for module in model.modules():
        layers = [each for each in module.children() if isinstance(each, torch.nn.Linear) and id(each.weight) in used]
        total += sum({layer.in_features for layer in layers})
    return total * torch.bfloat16.itemsize
