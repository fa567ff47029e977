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
    tolerance: float
    is_logits: bool = True


class Element(msgspec.Struct, frozen=True):
    step: int
    output: str
    index: tuple[int, ...]
    expected: float
    found: float
    rel_error: float
    tolerance: float  # its output's


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """Relative errors and the tolerance are shares of each tensor's scale. A NaN is an infinite error."""

    passed: bool
    tolerance: float  # the largest, if the tensors have their own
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
    return measure([Pair(0, "tensor", _as_array(expected), _as_array(found), tolerance)])[0]


def allowance(expected: NDArray[Any], tolerance: float) -> float:
    """Integers must be equal."""
    return tolerance * scale_of(expected) if expected.dtype.kind == "f" else 0.0


def measure(pairs: Sequence[Pair]) -> tuple[Figures, list[Element]]:
    """The figures of all, and each pair's worst element."""
    misshapen = [pair for pair in pairs if pair.found.shape != pair.expected.shape]
    comparable = [pair for pair in pairs if pair.found.shape == pair.expected.shape and pair.expected.size]
    with np.errstate(all="ignore"):
        errors = [_errors_of(pair) for pair in comparable]
    elements = max(sum(pair.expected.size for pair in comparable), 1)
    mismatches = sum(each.mismatches for each in errors)
    agreements = [agrees for each in errors for agrees in each.agreements]
    divergences = [divergence for each in errors for divergence in each.divergences]
    worst = [each.worst for each in errors]
    overall = max(worst, key=lambda element: element.rel_error, default=None)
    figures = Figures(
        passed=not mismatches,
        tolerance=max(pair.tolerance for pair in pairs),
        max_abs_error=max((each.largest for each in errors), default=0.0),
        mean_abs_error=sum(each.total for each in errors) / elements,
        max_rel_error=overall.rel_error if overall else 0.0,
        mean_rel_error=sum(each.total / each.scale for each in errors) / elements,
        mismatch_ratio=mismatches / elements,
        worst=overall,
        top1_agreement=float(np.mean(agreements)) if agreements else None,
        mean_kl=float(np.mean(divergences)) if divergences else None,
        max_kl=max(divergences, default=None),
    )
    if misshapen:
        figures = _with_shape_mismatch(figures, misshapen[0])
    return figures, worst


@dataclass(frozen=True)
class _Errors:
    """Of one pair's elements."""

    scale: float
    largest: float
    total: float
    mismatches: int
    worst: Element
    agreements: list[bool]  # for each row of logits
    divergences: list[float]


def _errors_of(pair: Pair) -> _Errors:
    expected = pair.expected.astype(np.float64)
    found = pair.found.astype(np.float64)
    error = np.where(found == expected, 0, np.abs(found - expected))  # equal infinities agree
    error = np.nan_to_num(error, nan=np.inf, posinf=np.inf)
    allowed = allowance(pair.expected, pair.tolerance)
    if pair.expected.dtype.kind == "f":
        allowed += MASK_TOLERANCE * np.nan_to_num(np.abs(expected), posinf=0)
    scale = scale_of(pair.expected) or 1
    index = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
    largest = float(error[index])
    has_rows = pair.is_logits and expected.ndim > 0
    return _Errors(
        scale=scale,
        largest=largest,
        total=float(error.sum()),
        mismatches=int((error > allowed).sum()),
        worst=Element(
            pair.step, pair.output, index, float(expected[index]), float(found[index]), largest / scale, pair.tolerance
        ),
        agreements=np.ravel(found.argmax(-1) == expected.argmax(-1)).tolist() if has_rows else [],
        divergences=np.ravel(kl_divergence(expected, found)).tolist() if has_rows else [],
    )


def _with_shape_mismatch(figures: Figures, pair: Pair) -> Figures:
    return msgspec.structs.replace(
        figures,
        passed=False,
        max_abs_error=np.inf,
        max_rel_error=np.inf,
        mismatch_ratio=1.0,
        shape_mismatch=f"{pair.output} is {list(pair.found.shape)}, not {list(pair.expected.shape)}",
    )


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
    log_p = _log_softmax(expected)
    log_q = _log_softmax(found)
    p = np.exp(log_p)
    total = np.sum(p * (log_p - log_q), axis=-1, where=p > 0)
    return np.nan_to_num(total, nan=np.inf, posinf=np.inf).clip(min=0)


def _log_softmax(logits: NDArray[np.float64]) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
