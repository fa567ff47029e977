"""How far a bundle may be from torch. docs/parity.md gives the reasons."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Quantization
from twostroke.checker.figures import FP32_TOLERANCE

GPU_MARGIN = 3  # times torch's own worst error in the bundle's dtype
_MOST_TOLERANCE = 0.5  # however far torch is from itself. At 1, an output of zeros would pass.
_FLOOR_MARGIN = 4  # times the 90th percentile of a quantized bundle's errors


class Tolerances(NamedTuple):
    by_output: dict[str, float]  # for every element of an output, by its full name
    default: float  # for those of any other output
    mean: float | None  # for the mean of all

    def of(self, output: str) -> float:
        return self.by_output.get(output, self.default)


def tolerances(
    torch_errors: NDArray[np.float32],
    quantized: Quantization | None,
    rounds_its_own_way: bool,
    has_own_prompts: bool = False,
) -> Tolerances:
    rounding = GPU_MARGIN * torch_errors.max() if rounds_its_own_way else np.median(torch_errors)
    tolerance = min(FP32_TOLERANCE + float(rounding), _MOST_TOLERANCE)
    if quantized is None:
        return Tolerances({}, tolerance, None)
    # Other sequences or kernels round differently, so single elements may be well past those of the export.
    element_margin = 4 if has_own_prompts else 2
    mean_margin = 3 if has_own_prompts else 1.3
    largest = element_margin * quantized.max_rel_error
    by_output = {}
    if quantized.error_by_output and not has_own_prompts:
        floor = min(_floor(quantized), largest)
        for output, error in quantized.error_by_output.items():
            by_output[output] = tolerance + max(element_margin * error, floor)
    return Tolerances(by_output, tolerance + largest, mean=tolerance / 4 + mean_margin * quantized.mean_rel_error)


def _floor(quantized: Quantization) -> float:
    """What any output may reach, since its error at export may have been small by chance."""
    if quantized.has_router:  # other kernels may flip a route in any output
        return _MOST_TOLERANCE
    usual = float(np.percentile(list(quantized.error_by_output.values()), 90))
    return min(_FLOOR_MARGIN * usual, _MOST_TOLERANCE)
