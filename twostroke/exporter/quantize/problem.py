"""One matrix and the inputs that it is rounded for. Its outputs are independent, so it is widened a slice at a time."""

from collections.abc import Iterator

import torch

from twostroke.exporter.quantize.feedback import Feedback, root_mean_square
from twostroke.exporter.quantize.rounding import Grid, Rounded, round_to_nearest, search_scales

_SLICE = 2**24  # weights


class Problem:
    def __init__(
        self, matrix: torch.Tensor, inputs: torch.Tensor | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        """The matrix is [inputs, outputs], and its inputs, if known, [tokens, inputs]. `dtype` is the bundle's."""
        self._matrix = matrix
        self._inputs = None if inputs is None else inputs.to(device).to(torch.float32, copy=True)
        self._dtype = dtype
        self._device = device
        self._shrink = torch.ones(len(matrix), dtype=torch.float32, device=device)

    def centre(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes their mean from the inputs. Returns it, and the bias that makes up for it."""
        assert self._inputs is not None
        mean = self._inputs.mean(0).to(self._dtype).float()
        self._inputs -= mean
        return mean.cpu(), torch.cat([mean @ weights for _, weights in self._slices()]).cpu()

    def balance(self) -> torch.Tensor:
        """Multiplies each input by a factor, and divides its weights by that. Returns the factors.

        A block has one scale, on either side of the product, so a large feature drowns its neighbours. Giving the
        weights half of each feature's size evens both sides out (as SmoothQuant and AWQ do).
        """
        assert self._inputs is not None
        norms = torch.stack([torch.linalg.vector_norm(weights, dim=1) for _, weights in self._slices()])
        of_weights = _relative(norms.square().sum(0).sqrt())
        of_inputs = _relative(root_mean_square(self._inputs))
        self._shrink = (of_weights / of_inputs).sqrt().to(self._dtype).float()
        self._inputs *= self._shrink
        return self._shrink.cpu()

    def search(self, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
        """The best [blocks, outputs] scales, and each output's mean squared error if it is rounded to the nearest."""
        importance = self._importance()
        found = [search_scales(weights, grid, importance, self._dtype) for _, weights in self._slices()]
        scales, errors = zip(*found, strict=True)
        return torch.cat(scales, dim=1).cpu(), torch.cat(errors).cpu()

    def round(self, grid: Grid, scales: torch.Tensor | None = None) -> Rounded:
        """`scales` are those of an earlier search. Feedback gains next to nothing on 8 bits in small blocks."""
        if scales is None:
            scales, _ = self.search(grid)
        round_slice = round_to_nearest
        if self._inputs is not None and (grid.bits == 4 or grid.block == len(self._matrix)):
            round_slice = Feedback(self._inputs).round
        levels = torch.empty(self._matrix.shape, dtype=torch.int8)
        for outputs, weights in self._slices():
            levels[:, outputs] = round_slice(weights, grid, scales[:, outputs].to(self._device)).cpu()
        return Rounded(grid, levels, scales)

    def _importance(self) -> torch.Tensor:
        return torch.ones_like(self._shrink) if self._inputs is None else root_mean_square(self._inputs).square()

    def _slices(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Some outputs, and their weights in fp32 on the device, which last until the next slice."""
        width, count = self._matrix.shape
        step = min(max(_SLICE // width, 1), count)
        buffer = torch.empty(width * step, dtype=torch.float32, device=self._device)
        for start in range(0, count, step):
            outputs = slice(start, start + step)
            stored = self._matrix[:, outputs].to(self._device)
            weights = buffer[: stored.numel()].view(stored.shape).copy_(stored)
            yield outputs, weights.div_(self._shrink[:, None])


def _relative(sizes: torch.Tensor) -> torch.Tensor:
    return (sizes / sizes.median()).nan_to_num(1, 1).clamp(0.1, 100)
