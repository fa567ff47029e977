"""GPTQ (Frantar et al., 2022): rounds an input at a time, the largest first, each absorbing the earlier errors.

With the inputs sorted by size and their correlations factored as L Lᵀ, rounding goes from the last to the first.
Input i absorbs L[j, i] / L[i, i] of input j's error, in units of their sizes.

The correlations are a diagonal plus VᵀV, where V is [tokens, inputs]. So below any strip of inputs, L is Vᵀ G for some
[tokens, strip] matrix G. Where there are far more inputs than tokens, those take less time and memory than L does.
"""

from dataclasses import dataclass

import torch

from twostroke.exporter.quantize.rounding import Grid

_SHRINKAGE = 0.3  # of the inputs' correlations towards none: a small text overstates them
_STRIP = 256  # inputs
_WIDE = 3  # inputs for each token, past which L is kept by strips


@dataclass(frozen=True)
class _Strip:
    inputs: slice
    shares: torch.Tensor  # [strip, strip] how much of the column's error the row absorbs. Upper triangular.
    gains: torch.Tensor | None  # [strip, tokens] how much of the later strips' error on each token. The last has none.


class Feedback:
    """For any matrix that reads these [tokens, inputs]. It holds at most one [inputs, inputs] matrix."""

    def __init__(self, inputs: torch.Tensor) -> None:
        tokens, width = inputs.shape
        sizes = root_mean_square(inputs)
        sizes = sizes.clamp(min=1e-4 * float(sizes.mean()) or 1)
        self._order = sizes.argsort()
        sizes = sizes[self._order]
        unit = inputs.index_select(1, self._order).mul_(((1 - _SHRINKAGE) / tokens) ** 0.5 / sizes)  # V
        self._strips = _factor(unit, sizes, _STRIP if width > _WIDE * tokens else width)
        self._inputs = unit.mul_(sizes)

    def round(self, weight: torch.Tensor, grid: Grid, scales: torch.Tensor) -> torch.Tensor:
        """Returns the levels."""
        # Once an input is rounded, its row of `wanted` becomes its error, and its row of `targets` its levels.
        wanted = weight.index_select(0, self._order)
        targets = wanted.clone()
        block_scales = scales.unbind()
        steps = [block_scales[index // grid.block] for index in self._order.tolist()]
        token_errors = weight.new_zeros(len(self._inputs) if len(self._strips) > 1 else 0, weight.shape[1])
        for strip in reversed(self._strips):
            rows = strip.inputs
            if strip.gains is not None:
                targets[rows].addmm_(strip.gains, token_errors)
            _round_by_halves(range(len(strip.shares)), wanted[rows], targets[rows], strip.shares, steps[rows], grid)
            if rows.start:
                token_errors.addmm_(self._inputs[:, rows], wanted[rows])
        return targets.to(torch.int8).index_select(0, self._order.argsort())


def sum_of_squares(rows: torch.Tensor) -> torch.Tensor:
    """Of each column, with no copy of the whole."""
    return torch.stack([strip.square().sum(0) for strip in rows.split(64)]).sum(0)


def root_mean_square(rows: torch.Tensor) -> torch.Tensor:
    return (sum_of_squares(rows) / len(rows)).sqrt()


def _factor(unit: torch.Tensor, sizes: torch.Tensor, step: int) -> list[_Strip]:
    """A blocked Cholesky factorization. What is left to factor is always the diagonal plus Vᵀ `remaining` V."""
    tokens, width = unit.shape
    diagonal = 1 - tokens * root_mean_square(unit).square()
    remaining = torch.diag(unit.new_ones(tokens if step < width else 0))
    strips = []
    for start in range(0, width, step):
        inputs = slice(start, start + step)
        projected = remaining @ unit[:, inputs] if start else unit[:, inputs]
        block = _lower_product(unit[:, inputs], projected)
        block.diagonal().add_(diagonal[inputs])
        lower = torch.linalg.cholesky(block, out=block)
        divisors = lower.diagonal() * sizes[inputs]
        gains = None
        if inputs.stop < width:
            gains = torch.linalg.solve_triangular(lower, projected.T, upper=False)  # Gᵀ
            remaining.addmm_(gains.T, gains, alpha=-1)
            gains /= divisors[:, None]
        strips.append(_Strip(inputs, lower.div_(divisors).mul_(sizes[inputs, None]).T, gains))
    return strips


def _lower_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The lower triangle of a symmetric leftᵀ right, stored by column, which is how LAPACK factors in place."""
    width = left.shape[1]
    upper = left.new_zeros(width, width)
    for start in range(0, width, _STRIP):
        rows = slice(start, start + _STRIP)
        upper[rows, start:].addmm_(left[:, rows].T, right[:, start:])
    return upper.T


def _round_by_halves(
    rows: range,
    wanted: torch.Tensor,
    targets: torch.Tensor,
    shares: torch.Tensor,
    steps: list[torch.Tensor],
    grid: Grid,
) -> None:
    """So that nearly all of the work is in large products."""
    start = rows.start
    stop = rows.stop
    if len(rows) == 1:
        levels = grid.round_(targets[start].div_(steps[start]))
        wanted[start].addcmul_(levels, steps[start], value=-1)
        return
    middle = (start + stop) // 2
    _round_by_halves(range(middle, stop), wanted, targets, shares, steps, grid)
    targets[start:middle].addmm_(shares[start:middle, middle:stop], wanted[middle:stop])
    _round_by_halves(range(start, middle), wanted, targets, shares, steps, grid)
