"""Rounds a [inputs, outputs] matrix to signed integers, with one scale for each block of an output's inputs."""

from dataclasses import dataclass

import torch

_CLIPS = (1.1, 1.05, 1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
_TILE = 2**18  # weights that stay in a CPU's cache through the search for their scales


@dataclass(frozen=True)
class Grid:
    bits: int
    block: int
    signed_scales: bool  # a negative one lets a block's largest weight take the extra level below zero

    def round_(self, ratios: torch.Tensor) -> torch.Tensor:
        """To the nearest levels, in place."""
        return ratios.round_().clamp_(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)


@dataclass(frozen=True)
class Rounded:
    grid: Grid
    levels: torch.Tensor  # [inputs, outputs] int8
    scales: torch.Tensor  # [blocks, outputs]


def search_scales(
    weight: torch.Tensor, grid: Grid, importance: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales with the least error, weighted by each input's mean square, and that error for each output."""
    blocks = weight.unflatten(0, (-1, grid.block))  # [blocks, block, outputs]
    importance = importance.view(-1, 1, grid.block)
    step = max(_TILE // blocks[0].numel(), 1) if weight.is_cpu else len(blocks)
    tiles = zip(blocks.split(step), importance.split(step), strict=True)
    scales, errors = zip(*(_search_tile(tile, grid, weights, dtype) for tile, weights in tiles), strict=True)
    return torch.cat(scales).squeeze(1), torch.cat(errors).sum((0, 1))


def round_to_nearest(weight: torch.Tensor, grid: Grid, scales: torch.Tensor) -> torch.Tensor:
    """Returns the levels."""
    levels = grid.round_(weight.unflatten(0, (-1, grid.block)) / scales[:, None])
    return levels.flatten(0, 1).to(torch.int8)


def _search_tile(
    blocks: torch.Tensor, grid: Grid, importance: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The best scales and their errors, both [blocks, 1, outputs]."""
    low = blocks.amin(1, keepdim=True)
    high = blocks.amax(1, keepdim=True)
    half = 2 ** (grid.bits - 1)
    if grid.signed_scales:
        widest = torch.where(-low > high, low, high) / -half
    else:
        widest = torch.maximum(-low / half, high / (half - 1))

    clips = torch.tensor(_CLIPS if grid.bits < 8 else (1.0,)).to(blocks.device)
    candidates = (widest * clips[:, None]).to(dtype).float()  # [blocks, clips, outputs], as they will be stored
    candidates.masked_fill_(candidates == 0, torch.finfo(torch.float16).tiny)
    misses = torch.empty_like(blocks)
    errors = []
    for scales in candidates.split(1, dim=1):
        levels = grid.round_(torch.div(blocks, scales, out=misses))
        torch.addcmul(blocks, levels, scales, value=-1, out=misses)
        errors.append(importance @ misses.mul_(misses))
    least, best = torch.cat(errors, dim=1).min(1, keepdim=True)
    return candidates.gather(1, best), least
