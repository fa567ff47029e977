"""Known answers for Norm, from numpy in float64."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from twostroke.cpu_kernels.self_test.harness import Test, compare, normal, run_operator

_EPSILON = 0.1


def tests() -> Iterator[Test]:
    yield "a layer norm by itself", partial(_test_norm, True)
    yield "an RMS norm by itself", partial(_test_norm, False)


def _test_norm(is_centred: bool, library: Path) -> None:
    """With rows for several tasks. Only the layer norm has a bias."""
    rows = normal(3, 77, 80) + 2
    scale, bias = normal(2, 80)
    feed = [rows, scale, bias] if is_centred else [rows, scale]
    (found,) = run_operator(library, "Norm", {"centred": int(is_centred), "epsilon": _EPSILON}, [feed])
    exact = rows.astype(np.float64)
    if is_centred:
        exact -= exact.mean(axis=-1, keepdims=True)
    expected = exact / np.sqrt(np.mean(exact**2, axis=-1, keepdims=True) + _EPSILON) * scale
    compare(found, expected + bias if is_centred else expected)
