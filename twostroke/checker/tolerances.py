"""How far a bundle may be from torch. docs/parity.md gives the reasons."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Quantization
from twostroke.checker.figures import FP32_TOLERANCE

GPU_MARGIN = 3  # times torch's own worst error in the bundle's dtype
_MOST_TOLERANCE = 0.5  # however far torch is from itself. At 1, an output of zeros would pass.


class Tolerances(NamedTuple):
    each: float  # for every element
    mean: float | None  # for the mean of all


def tolerances(
    torch_errors: NDArray[np.float32],
    quantized: Quantization | None,
    rounds_its_own_way: bool,
    has_own_prompts: bool = False,
) -> Tolerances:
    rounding = GPU_MARGIN * torch_errors.max() if rounds_its_own_way else np.median(torch_errors)
    tolerance = min(FP32_TOLERANCE + float(rounding), _MOST_TOLERANCE)
    if quantized is None:
        return Tolerances(tolerance, None)
    # Other sequences or kernels round differently, so single elements may be well past those of the export.
    element_margin = 4 if has_own_prompts else 2
    mean_margin = 3 if has_own_prompts else 1.3
    return Tolerances(
        each=tolerance + element_margin * quantized.max_rel_error,
        mean=tolerance / 4 + mean_margin * quantized.mean_rel_error,
    )
