"""A known answer for a chain whose inner values live for different lengths, and so share some of their buffers."""

from collections.abc import Iterator

import numpy as np

from twostroke.cpu_kernels.self_test.cases import (
    Case,
    Link,
    Step,
    Test,
    normal,
)
from twostroke.cpu_kernels.self_test.linear import product_and_sum

_WIDTH = 64
_ROWS, _RESULT = 0, 1  # the chain's input and its output
# Each link multiplies one value by the matrix and adds another, and gives the third.
_LINKS = ((_ROWS, _ROWS, 2), (2, _ROWS, 3), (3, 3, 4), (4, 3, 5), (5, 4, 6), (6, 2, _RESULT))


def tests() -> Iterator[Test]:
    yield "a chain of products", _test_products


def _test_products() -> Iterator[Case]:
    matrix = normal(_WIDTH, _WIDTH) / 8
    attributes, file = product_and_sum(matrix)
    links = [Link("Linear", attributes, [rows, added], [result]) for rows, added, result in _LINKS]
    steps = []
    for height in 1, 29:
        given = normal(height, _WIDTH)
        values = {_ROWS: given.astype(np.float64)}
        for rows, added, result in _LINKS:
            values[result] = values[rows] @ matrix + values[added]
        steps.append(Step([given], values[_RESULT]))
    yield Case(links, steps, file)
