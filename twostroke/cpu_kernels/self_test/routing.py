"""Known answers for Route and WeightedSum, from numpy in float64."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from twostroke.cpu_kernels.self_test.cases import (
    Array,
    Case,
    Link,
    Step,
    Test,
    adding_input,
    normal,
    operator_case,
)

_HEIGHTS = (1, 70)
_WIDTH = 208  # more than one run of a formula takes
_EXPERTS, _CHOICES = 21, 3


def tests() -> Iterator[Test]:
    for softmax_first, scaling in product((0, 1), range(3)):
        yield "a router", partial(_test_route, softmax_first, scaling)
    yield "a weighted sum", _test_sum


def _test_route(softmax_first: int, scaling: int) -> Iterator[Case]:
    attributes = {"choices": _CHOICES, "softmax_first": softmax_first, "scaling": scaling}
    feeds = [[normal(height, _EXPERTS), normal(height, _WIDTH)] for height in _HEIGHTS]
    # The chain's one output is value 2, so each of the three takes that place in turn.
    for index, outputs in enumerate(([2, 3, 4], [3, 2, 4], [3, 4, 2])):
        steps = [Step([scores, rows], _routed(scores, rows, softmax_first, scaling)[index]) for scores, rows in feeds]
        yield Case([Link("Route", attributes, [0, 1], outputs)], steps)


def _routed(scores: Array, rows: Array, softmax_first: int, scaling: int) -> tuple[Array, Array, Array]:
    chosen = np.argsort(-scores)[:, :_CHOICES]
    scores = scores.astype(np.float64)
    weights = np.take_along_axis(_shares(np.exp(scores)) if softmax_first else scores, chosen, 1)
    scaled = (weights, _shares(weights), _shares(np.exp(weights)))[scaling]
    return scaled, rows.repeat(_CHOICES, 0), np.eye(_EXPERTS)[chosen.ravel()]


def _test_sum() -> Iterator[Case]:
    steps = []
    for height in _HEIGHTS:
        rows = normal(height * _CHOICES, _WIDTH)
        weights = normal(height, _CHOICES)
        residual = normal(height, _WIDTH)
        choices = rows.reshape(-1, _CHOICES, _WIDTH).astype(np.float64)
        steps.append(Step([rows, weights, residual], np.einsum("tc,tcw->tw", weights, choices) + residual))
    yield operator_case("WeightedSum", {"after": adding_input(2)}, steps)


def _shares(values: Array) -> Array:
    shares: Array = values / values.sum(1, keepdims=True)
    return shares
