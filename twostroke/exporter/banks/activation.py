"""What an expert computes between its two products, and where its gate lies among the first product's outputs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch

Kind = Literal["swish", "gelu_tanh", "relu2"]
Layout = tuple[slice, slice]  # the gate's outputs, and the up projection's
Gating = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_SMALL = 0.25  # below any limit
_LARGE = 2.0**20  # above any


@dataclass(frozen=True)
class Activation:
    """`relu2` has no gate, and only `swish` has parameters. docs/experts.md has the formulas."""

    kind: Kind
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0  # 0 for none

    @property
    def is_gated(self) -> bool:
        return self.kind != "relu2"

    def __call__(self, gate: torch.Tensor | None, up: torch.Tensor) -> torch.Tensor:
        if gate is None:
            return up.relu().square()
        if self.kind == "gelu_tanh":
            return torch.nn.functional.gelu(gate, approximate="tanh") * up
        if self.limit:
            gate = gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)


SWIGLU = Activation("swish")
GEGLU = Activation("gelu_tanh")
SQUARED_RELU = Activation("relu2")


def halves(inner: int) -> Layout:
    return slice(inner), slice(inner, None)


INTERLEAVED: Layout = slice(0, None, 2), slice(1, None, 2)


def layouts(inner: int) -> Iterator[Layout]:
    for first, second in halves(inner), INTERLEAVED:
        yield first, second
        yield second, first


def learn_gated(apply: Callable[[torch.Tensor], torch.Tensor], inner: int) -> tuple[Activation, Layout] | None:
    """`apply` takes [rows, 2 * inner] to [rows, inner]. None if it is no activation that we know."""
    gate = _of_every_size(inner, seed=0)
    up = _of_every_size(inner, seed=1)
    for layout in layouts(inner):
        gating = _taking_them_apart(apply, layout)
        expected = gating(gate, up)
        for candidate in SWIGLU, GEGLU, _fit_swish(gating, inner):
            if _agree(candidate(gate, up), expected, size=gate.abs().clamp(max=1) * up.abs()):
                return candidate, layout
    return None


def learn_ungated(apply: Callable[[torch.Tensor], torch.Tensor], inner: int) -> Activation | None:
    up = _of_every_size(inner, seed=0)
    return SQUARED_RELU if _agree(SQUARED_RELU(None, up), apply(up.clone()), size=up.square()) else None


def _taking_them_apart(apply: Callable[[torch.Tensor], torch.Tensor], layout: Layout) -> Gating:
    def gating(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        both = gate.new_empty(len(gate), 2 * gate.shape[1])
        both[:, layout[0]] = gate
        both[:, layout[1]] = up
        return apply(both).double()

    return gating


def _fit_swish(gating: Gating, inner: int) -> Activation:
    """The only parameters that could fit. They are NaN, or just wrong, if it is no swish."""

    def at(gate: float, up: float) -> torch.Tensor:
        return gating(*(torch.full((1, inner), each, dtype=torch.float64) for each in (gate, up)))[0, 0]

    def activated(gate: float) -> torch.Tensor:
        return (at(gate, _SMALL) - at(gate, 0)) / _SMALL

    def tidy(value: torch.Tensor) -> float:
        return float(f"{float(value):.6g}")  # a module may compute in fp32

    alpha = torch.logit(activated(_SMALL) / _SMALL) / _SMALL
    beta = at(_LARGE, 0) / activated(_LARGE)
    limit = (at(_LARGE, _LARGE) - at(_LARGE, 0)) / activated(_LARGE)
    return Activation("swish", tidy(alpha), tidy(beta), tidy(limit) if 0 < limit < _LARGE / 2 else 0.0)


def _of_every_size(inner: int, seed: int) -> torch.Tensor:
    """[rows, inner], of both signs, from 0.01 to fp16's largest."""
    generator = torch.Generator().manual_seed(seed)
    shape = (math.ceil(8192 / inner), inner)
    sizes = 10 ** torch.empty(shape, dtype=torch.float64).uniform_(-2, 4.8, generator=generator)
    return sizes * torch.randn(shape, generator=generator).sign()


def _agree(found: torch.Tensor, expected: torch.Tensor, size: torch.Tensor) -> bool:
    """`size` stands in for a result that is nearly 0, as a shut gate's is."""
    return found.shape == expected.shape and bool(((found - expected).abs() <= 2e-5 * (expected.abs() + size)).all())
