"""How far tensors are from torch's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.reference import scale_of

FP32_TOLERANCE = 1e-4  # of a tensor's scale; docs/parity.md gives the reasons
MASK_TOLERANCE = 1e-6  # of each value, which matters only for the huge ones that mask and are left out of the scale


@dataclass(frozen=True)
class Pair:
    step: int
    output: str
    expected: NDArray[Any]
    found: NDArray[Any]
    is_logits: bool = True


class Element(msgspec.Struct, frozen=True):
    step: int
    output: str
    index: tuple[int, ...]
    expected: float
    found: float
    rel_error: float


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """Relative errors and the tolerance are shares of each tensor's scale. A NaN is an infinite error."""

    passed: bool
    tolerance: float
    max_abs_error: float
    mean_abs_error: float
    max_rel_error: float
    mean_rel_error: float
    mismatch_ratio: float  # the share of elements that are out of tolerance
    worst: Element | None
    top1_agreement: float | None  # along the last axis
    mean_kl: float | None  # of the found distribution from the expected one, in nats
    max_kl: float | None
    shape_mismatch: str | None = None

    def __bool__(self) -> bool:
        return self.passed


def compare(found: Any, expected: Any, tolerance: float = FP32_TOLERANCE) -> Figures:
    """Any two tensors or arrays. The result is true if they agree; a NaN or another shape never does."""
    return measure([Pair(0, "tensor", _as_array(expected), _as_array(found))], tolerance)[0]


def allowance(expected: NDArray[Any], tolerance: float) -> float:
    """Integers must be equal."""
    return tolerance * scale_of(expected) if expected.dtype.kind == "f" else 0.0


def measure(pairs: Sequence[Pair], tolerance: float) -> tuple[Figures, list[Element]]:
    """The figures of all, and each pair's worst element."""
    sums, worst, largest = np.zeros(4), [], 0.0  # sums of absolute and relative errors, mismatches and elements
    agreements, divergences, misshapen = [], [], None
    for pair in pairs:
        if pair.found.shape != pair.expected.shape:
            misshapen = misshapen or f"{pair.output} is {list(pair.found.shape)}, not {list(pair.expected.shape)}"
            continue
        if not pair.expected.size:
            continue
        expected, found = pair.expected.astype(np.float64), pair.found.astype(np.float64)
        with np.errstate(all="ignore"):
            error = np.nan_to_num(np.where(found == expected, 0, np.abs(found - expected)), nan=np.inf, posinf=np.inf)
            allowed = allowance(pair.expected, tolerance)
            if pair.expected.dtype.kind == "f":
                allowed += MASK_TOLERANCE * np.nan_to_num(np.abs(expected), posinf=0)
            if pair.is_logits and expected.ndim:
                agreements += np.ravel(found.argmax(-1) == expected.argmax(-1)).tolist()
                divergences += np.ravel(kl_divergence(expected, found)).tolist()
        scale = scale_of(pair.expected) or 1
        sums += error.sum(), error.sum() / scale, (error > allowed).sum(), error.size
        index = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
        largest = max(largest, float(error[index]))
        values = float(expected[index]), float(found[index]), float(error[index]) / scale
        worst.append(Element(pair.step, pair.output, index, *values))
    mean_abs, mean_rel, mismatch_ratio = (sums[:3] / max(sums[3], 1)).tolist()
    overall = max(worst, key=lambda element: element.rel_error, default=None)
    figures = Figures(
        passed=not misshapen and not sums[2],
        tolerance=tolerance,
        max_abs_error=np.inf if misshapen else largest,
        mean_abs_error=mean_abs,
        max_rel_error=np.inf if misshapen else overall.rel_error if overall else 0.0,
        mean_rel_error=mean_rel,
        mismatch_ratio=1.0 if misshapen else mismatch_ratio,
        worst=overall,
        top1_agreement=float(np.mean(agreements)) if agreements else None,
        mean_kl=float(np.mean(divergences)) if divergences else None,
        max_kl=max(divergences, default=None),
        shape_mismatch=misshapen,
    )
    return figures, worst


def _as_array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    return array if array.dtype.kind in "biuf" else array.astype(np.float64)


def kl_divergence(expected: NDArray[np.float64], found: NDArray[np.float64]) -> Any:
    """From logits, along the last axis. A NaN gives infinity."""
    p, q = (x - x.max(-1, keepdims=True) for x in (expected, found))
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (p, q))
    total = np.sum(np.exp(p) * (p - q), axis=-1, where=np.exp(p) > 0)
    return np.nan_to_num(total, nan=np.inf, posinf=np.inf).clip(min=0)
