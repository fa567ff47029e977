"""GPTQ (Frantar et al., 2022): rounds an input at a time, the largest first, each absorbing the earlier errors."""

import torch

from twostroke.exporter.quantize.rounding import Grid

_SHRINKAGE = 0.3  # of the inputs' correlations towards none: a small text overstates them
_STRIP = 512  # rows of the correlations that one product gives


class Feedback:
    """For any matrix that reads these [tokens, inputs]. It takes one [inputs, inputs] matrix of memory, and no copy."""

    def __init__(self, inputs: torch.Tensor) -> None:
        sizes = root_mean_square(inputs)
        sizes = sizes.clamp(min=1e-4 * float(sizes.mean()) or 1)
        self._order = sizes.argsort()  # rounding goes from the last to the first
        sizes = sizes[self._order]
        correlations = _correlations(inputs.index_select(1, self._order).div_(sizes))
        # With correlations = L Lᵀ, input i should absorb L[j, i] / L[i, i] of input j's error, in units of their sizes.
        lower = torch.linalg.cholesky(correlations, out=correlations)
        self._shares = lower.div_(lower.diagonal() * sizes).mul_(sizes[:, None]).T  # [i, j]

    def round(self, weight: torch.Tensor, grid: Grid, scales: torch.Tensor) -> torch.Tensor:
        """Returns the levels."""
        # Once an input is rounded, its row of `wanted` becomes its error, and its row of `targets` its levels.
        wanted = weight.index_select(0, self._order)
        targets = wanted.clone()
        block_scales = scales.unbind()
        steps = [block_scales[index // grid.block] for index in self._order.tolist()]
        self._round_range(0, len(wanted), wanted, targets, steps, grid)
        return targets.to(torch.int8).index_select(0, self._order.argsort())

    def _round_range(
        self, start: int, stop: int, wanted: torch.Tensor, targets: torch.Tensor, steps: list[torch.Tensor], grid: Grid
    ) -> None:
        """By halves, so that nearly all of the work is in large products."""
        if stop - start == 1:
            levels = grid.round_(targets[start].div_(steps[start]))
            wanted[start].addcmul_(levels, steps[start], value=-1)
            return
        middle = (start + stop) // 2
        self._round_range(middle, stop, wanted, targets, steps, grid)
        targets[start:middle].addmm_(self._shares[start:middle, middle:stop], wanted[middle:stop])
        self._round_range(start, middle, wanted, targets, steps, grid)


def root_mean_square(rows: torch.Tensor) -> torch.Tensor:
    """Of each column, with no copy of the whole."""
    squares = torch.stack([strip.square().sum(0) for strip in rows.split(64)])
    return (squares.sum(0) / len(rows)).sqrt()


def _correlations(unit: torch.Tensor) -> torch.Tensor:
    """Only the lower triangle, and stored by column, which is how LAPACK factors a matrix in place."""
    tokens, width = unit.shape
    upper = unit.new_zeros(width, width)
    for start in range(0, width, _STRIP):
        strip = slice(start, start + _STRIP)
        upper[strip, start:].addmm_(unit[:, strip].T, unit[:, start:], alpha=(1 - _SHRINKAGE) / tokens)
    return upper.fill_diagonal_(1).T
