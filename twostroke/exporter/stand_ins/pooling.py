"""Pooling at any length. torch's trace of these keeps the example's length, or its windows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Sizes = int | Sequence[int]
OutputSize = int | Sequence[int | None]


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """As an image that is one row high. torch calls another function where it has to return the indices."""

    def pair(height: int, width: Sizes) -> list[int]:
        return [height, *width] if isinstance(width, Sequence) else [height, width]

    window = pair(1, kernel_size), pair(1, stride or kernel_size), pair(0, padding), pair(1, dilation)
    return torch.max_pool2d(input.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def adaptive_average(rank: int, input: Tensor, output_size: OutputSize) -> Any:
    counts = _window_counts(rank, output_size)
    if _converts_as_it_is(input, counts):
        return NotImplemented
    pooled = input.float()
    for axis, count in counts.items():
        windows, inside = _windows(pooled, axis, count)
        means = torch.where(inside, windows, 0).sum(-1) / inside.sum(-1)
        pooled = means.movedim(-1, axis)
    return pooled.to(input.dtype)


def adaptive_maximum(rank: int, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    counts = _window_counts(rank, output_size)
    if _converts_as_it_is(input, counts):
        return NotImplemented
    for axis, count in counts.items():
        windows, _ = _windows(input, axis, count)
        input = windows.amax(-1).movedim(-1, axis)
    return input


def _window_counts(rank: int, output_size: OutputSize) -> dict[int, int]:
    """By axis, counted from the end. An axis that keeps its size is left out."""
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    return {axis: size for axis, size in enumerate(sizes, start=-rank) if size is not None}


def _converts_as_it_is(input: Tensor, counts: dict[int, int]) -> bool:
    """One window over everything, or equal windows on axes of fixed size."""
    if not all(isinstance(count, int) for count in counts.values()):
        return False
    is_global = all(count == 1 for count in counts.values())
    return is_global or all(
        isinstance(input.shape[axis], int) and input.shape[axis] % count == 0 for axis, count in counts.items()
    )


def _windows(input: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """[..., count, longest] values, a short window repeating its last, and which of [count, longest] are no repeats."""
    length = input.shape[axis]
    starts = torch.arange(count) * length // count
    ends = (torch.arange(1, count + 1) * length + count - 1) // count
    positions = starts[:, None] + torch.arange(length // count + 2)
    inside = positions < ends[:, None]
    return input.movedim(axis, -1)[..., torch.minimum(positions, ends[:, None] - 1)], inside
