"""Rounds a [inputs, outputs] matrix to signed integers, with one scale for each block of an output's inputs."""

from dataclasses import dataclass

import torch

_CLIPS = (1.1, 1.05, 1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
_SHRINKAGE = 0.3  # of the inputs' correlations towards none: a small text overstates them
_STRIP = 128


@dataclass(frozen=True)
class Grid:
    bits: int
    block: int
    signed_scales: bool  # a negative one lets a block's largest weight take the extra level below zero

    def levels(self, ratios: torch.Tensor) -> torch.Tensor:
        return ratios.round().clamp_(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)


@dataclass(frozen=True)
class Rounded:
    grid: Grid
    levels: torch.Tensor  # [inputs, outputs] int8
    scales: torch.Tensor  # [blocks, outputs]


def round_matrix(weight: torch.Tensor, grid: Grid, inputs: torch.Tensor | None, dtype: torch.dtype) -> Rounded:
    """For these [tokens, inputs], if any are known. Feedback gains next to nothing on 8 bits in small blocks."""
    importance = torch.ones(len(weight)) if inputs is None else inputs.square().mean(0)
    scales, _ = search_scales(weight, grid, importance, dtype)
    if inputs is not None and (grid.bits == 4 or grid.block == len(weight)):
        return round_with_feedback(weight, grid, scales, inputs)
    return round_to_nearest(weight, grid, scales)


def search_scales(
    weight: torch.Tensor, grid: Grid, importance: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales with the least error, weighted by each input's mean square, and that error for each output."""
    blocks, importance = weight.unflatten(0, (-1, grid.block)), importance.view(-1, grid.block, 1)
    low, high, half = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True), 2 ** (grid.bits - 1)
    widest = torch.maximum(-low / half, high / (half - 1))
    if grid.signed_scales:
        widest = torch.where(-low > high, low, high) / -half
    best, least = widest, torch.full_like(widest, torch.inf)
    for clip in _CLIPS if grid.bits < 8 else (1.0,):
        scales = (widest * clip).to(dtype).float()  # as they will be stored
        scales[scales == 0] = torch.finfo(torch.float16).tiny
        error = grid.levels(blocks / scales).mul_(scales).sub_(blocks).square_().mul_(importance).sum(1, keepdim=True)
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    return best.squeeze(1), least.sum((0, 1))


def round_to_nearest(weight: torch.Tensor, grid: Grid, scales: torch.Tensor) -> Rounded:
    levels = grid.levels(weight.unflatten(0, (-1, grid.block)) / scales[:, None])
    return Rounded(grid, levels.flatten(0, 1).to(torch.int8), scales)


def round_with_feedback(weight: torch.Tensor, grid: Grid, scales: torch.Tensor, inputs: torch.Tensor) -> Rounded:
    """GPTQ (Frantar et al., 2022): an input at a time, the largest first, each absorbing the earlier errors."""
    size = inputs.square().mean(0).sqrt()
    size = size.clamp(min=1e-4 * float(size.mean()) or 1)
    order = size.argsort(descending=True)
    size, unit = size[order], (inputs / size)[:, order]
    correlation = (unit.T @ unit).mul_((1 - _SHRINKAGE) / len(unit)).fill_diagonal_(1)
    # With correlation = U Uᵀ and U upper triangular, input i should absorb U[j, i] / U[i, i] of input j's error.
    upper = torch.linalg.cholesky(correlation.flip(0, 1)).flip(0, 1)
    share = (upper / upper.diagonal() * size[:, None] / size).T.contiguous()

    wanted, steps = weight[order], scales[order // grid.block]
    levels, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for start in range(0, len(wanted), _STRIP):
        strip = slice(start, start + _STRIP)
        targets = torch.addmm(wanted[strip], share[strip, :start], errors[:start])
        for i, target in enumerate(targets, start):
            levels[i] = grid.levels(target.addmv_(errors[start:i].T, share[i, start:i]) / steps[i])
            torch.addcmul(wanted[i], levels[i], steps[i], value=-1, out=errors[i])
    return Rounded(grid, levels[order.argsort()].to(torch.int8), scales)
