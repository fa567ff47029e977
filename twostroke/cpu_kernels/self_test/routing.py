"""Known answers for Route and WeightedSum, from numpy in float64."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from twostroke.cpu_kernels.self_test.harness import (
    Array,
    Link,
    Test,
    adding_input,
    compare,
    normal,
    run_chain,
    run_operator,
)

_HEIGHTS = (1, 70)
_WIDTH = 208  # more than one run of a formula takes
_EXPERTS, _CHOICES = 21, 3


def tests() -> Iterator[Test]:
    for softmax_first, scaling in product((0, 1), range(3)):
        yield "a router", partial(_test_route, softmax_first, scaling)
    yield "a weighted sum", _test_sum


def _test_route(softmax_first: int, scaling: int, library: Path) -> None:
    attributes = {"choices": _CHOICES, "softmax_first": softmax_first, "scaling": scaling}
    feeds = [[normal(height, _EXPERTS), normal(height, _WIDTH)] for height in _HEIGHTS]
    # The chain's one output is value 2, so each of the three takes that place in turn.
    for index, outputs in enumerate(([2, 3, 4], [3, 2, 4], [3, 4, 2])):
        results = run_chain(library, [Link("Route", attributes, [0, 1], outputs)], feeds, b"")
        for found, (scores, rows) in zip(results, feeds, strict=True):
            compare(found, _routed(scores, rows, softmax_first, scaling)[index])


def _routed(scores: Array, rows: Array, softmax_first: int, scaling: int) -> tuple[Array, Array, Array]:
    chosen = np.argsort(-scores)[:, :_CHOICES]
    scores = scores.astype(np.float64)
    weights = np.take_along_axis(_shares(np.exp(scores)) if softmax_first else scores, chosen, 1)
    scaled = (weights, _shares(weights), _shares(np.exp(weights)))[scaling]
    return scaled, rows.repeat(_CHOICES, 0), np.eye(_EXPERTS)[chosen.ravel()]


def _test_sum(library: Path) -> None:
    feeds = [[normal(rows * _CHOICES, _WIDTH), normal(rows, _CHOICES), normal(rows, _WIDTH)] for rows in _HEIGHTS]
    results = run_operator(library, "WeightedSum", {"after": adding_input(2)}, feeds)
    for found, (rows, weights, residual) in zip(results, feeds, strict=True):
        choices = rows.reshape(-1, _CHOICES, _WIDTH).astype(np.float64)
        compare(found, np.einsum("tc,tcw->tw", weights, choices) + residual)


def _shares(values: Array) -> Array:
    shares: Array = values / values.sum(1, keepdims=True)
    return shares
