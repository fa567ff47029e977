"""Known answers for Norm, from numpy in float64."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from twostroke.cpu_kernels.self_test.cases import (
    Attributes,
    Case,
    Step,
    Test,
    adding_input,
    normal,
    operator_case,
)

_EPSILON = 0.1
_WHOLE_ROWS: Attributes = {"size": 80, "start": 0, "width": 80, "shape": [], "after": [], "epsilon": _EPSILON}


def tests() -> Iterator[Test]:
    yield "a layer norm by itself", partial(_test_norm, True)
    yield "an RMS norm by itself", partial(_test_norm, False)
    yield "a norm for each head", partial(_test_columns, True)
    yield "a copy of some columns", partial(_test_columns, False)


def _test_norm(is_centred: bool) -> Iterator[Case]:
    """With rows for several tasks. Only the layer norm has a bias."""
    rows = normal(3, 77, 80) + 2
    scale, bias = normal(2, 80)
    feed = [rows, scale, bias] if is_centred else [rows, scale]
    attributes = {**_WHOLE_ROWS, "vectors": len(feed) - 1, "centred": int(is_centred)}
    exact = rows.astype(np.float64)
    if is_centred:
        exact -= exact.mean(axis=-1, keepdims=True)
    expected = exact / np.sqrt(np.mean(exact**2, axis=-1, keepdims=True) + _EPSILON) * scale
    yield operator_case("Norm", attributes, [Step(feed, expected + bias if is_centred else expected)])


def _test_columns(is_normed: bool) -> Iterator[Case]:
    """Two heads out of wider rows, and then a residual. A head is longer than one run of a formula."""
    size = 208
    rows, scale, residual = normal(70, 3 * size), normal(size), normal(70, 2, size)
    feed = [rows, scale, residual] if is_normed else [rows, residual]
    columns: Attributes = {"size": size, "start": 48, "width": 2 * size, "shape": [-1, 2, size]}
    work: Attributes = {"vectors": int(is_normed), "centred": 0, "after": adding_input(len(feed) - 1)}
    heads = rows[:, 48 : 48 + 2 * size].reshape(-1, 2, size).astype(np.float64)
    if is_normed:
        heads *= scale / np.sqrt(np.mean(heads**2, axis=-1, keepdims=True) + _EPSILON)
    yield operator_case("Norm", {**columns, **work, "epsilon": _EPSILON}, [Step(feed, heads + residual)])
