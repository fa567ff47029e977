"""Finds a bank's form among its module's parameters. A form counts only if it gives the module's own answers."""

from collections.abc import Iterator
from functools import cache
from itertools import permutations, product
from typing import Any

import torch

from twostroke.errors import UnsupportedModelError
from twostroke.exporter.banks import calls
from twostroke.exporter.banks.activation import GEGLU, SWIGLU, layouts, learn_gated, learn_ungated
from twostroke.exporter.banks.bank import Bank
from twostroke.exporter.eager import computing_in_fp32

_SIZES = (0.1, 1.0, 1.0, 10.0)  # of the rows that a form is tried on
_TOLERANCE = 5e-5  # of a row's norm


def read_bank(name: str, module: torch.nn.Module) -> Bank | None:
    """None for a module that declares no form and has none that we know. It may yet be traced as it is."""
    with computing_in_fp32(module) as twin:
        trial = _Trial(twin)
        if not calls.is_declared(module):
            return next(filter(trial.passes, _guesses(module)), None)
        bank = _declared(name, module, twin)
        if not trial.passes(bank):
            raise UnsupportedModelError(f"the experts in {name} compute more than two products and an activation")
        return bank


def _declared(name: str, module: Any, twin: Any) -> Bank:
    def matrices(stored: torch.Tensor) -> torch.Tensor:
        return stored.mT if module.is_transposed else stored

    down = matrices(module.down_proj)
    down_bias = module.down_proj_bias if module.has_bias else None
    inner = down.shape[2]
    if not module.has_gate:
        ungated = learn_ungated(twin.act_fn, inner)
        if ungated is None:
            raise UnsupportedModelError(
                f"the experts in {name} have no gate, and an activation other than squared ReLU"
            )
        up_bias = module.up_proj_bias if module.has_bias else None
        return Bank(ungated, None, matrices(module.up_proj), down, None, up_bias, down_bias)

    learned = learn_gated(twin._apply_gate, inner)
    if learned is None:
        raise UnsupportedModelError(
            f"the experts in {name} have an activation other than SwiGLU, clamped SwiGLU and GEGLU's tanh form"
        )
    activation, layout = learned
    gate, up = (matrices(module.gate_up_proj)[:, part] for part in layout)
    gate_bias, up_bias = (module.gate_up_proj_bias[:, part] if module.has_bias else None for part in layout)
    return Bank(activation, gate, up, down, gate_bias, up_bias, down_bias)


def _guesses(module: torch.nn.Module) -> Iterator[Bank]:
    """Every gated bank without biases that its two or three parameters could be."""
    experts = calls.count_experts(module)
    parameters = list(module.parameters())
    if len(parameters) not in (2, 3) or any(each.ndim not in (2, 3) or len(each) % experts for each in parameters):
        return
    stacked = [each.reshape(experts, -1, each.shape[-1]) for each in parameters]
    for order in permutations(stacked):
        for down, *others in product(*((each, each.mT) for each in order)):
            _, width, inner = down.shape
            pairs = [others]
            if len(others) == 1:  # the gate and the up projection are one matrix
                pairs = [[others[0][:, part] for part in layout] for layout in layouts(inner)]
            for gate, up in pairs:
                if gate.shape == up.shape == (experts, inner, width):
                    yield Bank(SWIGLU, gate, up, down)
                    yield Bank(GEGLU, gate, up, down)


class _Trial:
    """Runs a module's first and last experts."""

    def __init__(self, twin: torch.nn.Module) -> None:
        self._twin = twin
        self._experts = calls.count_experts(twin)
        self._tried = [0, self._experts - 1]
        self._chosen = torch.tensor([self._tried] * len(_SIZES))
        self._weights = torch.tensor([[0.75, 0.5]] * len(_SIZES))
        self._modules_answer = cache(self._run_module)

    def passes(self, bank: Bank) -> bool:
        expected = self._modules_answer(bank.width)
        if expected is None:
            return False
        found = torch.stack([bank.run(expert, _rows(bank.width)) for expert in self._tried], dim=1)
        if calls.is_routed(self._twin):
            found = calls.finished(self._twin, found, self._chosen, self._weights)
        if found.numel() != expected.numel():
            return False
        expected = expected.reshape(found.shape)
        # NaN in the weights is no fault of the form's. It is refused where torch's answers are recorded.
        return not ((found - expected).norm(dim=-1) > _TOLERANCE * expected.norm(dim=-1)).any()

    def _run_module(self, width: int) -> torch.Tensor | None:
        """None if it takes no rows of that width."""
        rows = _rows(width)
        try:
            if calls.is_routed(self._twin):
                summed: torch.Tensor = self._twin.forward(rows, self._chosen, self._weights)
                return summed
            every: torch.Tensor = self._twin.forward(rows.repeat(self._experts, 1))
            return every.reshape(self._experts, len(rows), width)[self._tried].transpose(0, 1)
        except (RuntimeError, IndexError):
            return None


def _rows(width: int) -> torch.Tensor:
    return torch.randn(len(_SIZES), width, generator=torch.Generator().manual_seed(0)) * torch.tensor(_SIZES)[:, None]
