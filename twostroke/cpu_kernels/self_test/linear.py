"""Known answers for Linear and Lookup, from numpy in float64."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from twostroke.bundle import wire
from twostroke.cpu_kernels import OPERATIONS
from twostroke.cpu_kernels.self_test.cases import (
    Array,
    Attributes,
    Case,
    Step,
    Test,
    adding_input,
    normal,
    operator_case,
)

_HEIGHTS = (*range(1, 14), 25, 170, 401)  # every height of a tile; several; groups of them, shared and each thread's
_DEPTH, _COLUMNS = 1088, 77  # several partial sums, and a last panel that is not full
_DISTINCT_BLOCKS = 113  # of a quantized product's rows, which repeat for the same reason as `normal`'s
_TYPES = {"fp32": wire.FLOAT, "fp16": wire.FLOAT16, "bf16": wire.BFLOAT16}
_BARE: Attributes = {"norm": 0, "epsilon": 0.0, "before": [], "bias": 0, "gated": 0, "after": []}
_FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Relu": lambda x, _: np.maximum(x, 0),
    "Sigmoid": lambda x, _: 1 / (1 + np.exp(-x)),
    "Tanh": lambda x, _: np.tanh(x),
    "Gelu": lambda x, _: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "Gelu tanh": lambda x, _: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


class _Matrix(NamedTuple):
    values: Array  # [depth, columns] in float64
    file: bytes
    attributes: dict[str, int]


def tests() -> Iterator[Test]:
    forms = [("fp32", "fp32"), ("fp16", "fp16"), ("bf16", "bf16"), ("fp16", "fp32"), ("bf16", "fp32")]
    for (precision, stored), by_column in product(forms, (False, True)):
        yield f"{precision} weights stored as {stored}", partial(_test_floats, precision, stored, by_column)
    yield "bf16 weights held in 12 bits", partial(_test_outliers, 1 / 2000)
    yield "bf16 weights too spread out for 12 bits", partial(_test_outliers, 1 / 4)
    for bits, block, scales in product((8, 4), (64, 32), _TYPES):
        yield f"int{bits} weights in blocks of {block}", partial(_test_quantized, bits, block, scales)
    for name in OPERATIONS[1:]:
        yield f"{name} after a product", partial(_test_function, name)
    yield "a gated product after RMS norm", partial(_test_block, 1)
    yield "a gated product after layer norm", partial(_test_block, 2)


def product_and_sum(values: Array) -> tuple[Attributes, bytes]:
    """The attributes and the weights file of a Linear that adds its second input to the product."""
    matrix = _floats(values)
    return {**_BARE, **matrix.attributes, "after": adding_input(1)}, matrix.file


def _test_floats(precision: str, stored: str, by_column: bool) -> Iterator[Case]:
    matrix = _floats(normal(_DEPTH, _COLUMNS), precision, stored, by_column)
    rows = normal(max(_HEIGHTS), _DEPTH)
    yield _product(matrix, rows, rows @ matrix.values)
    if by_column:
        yield from _lookups(matrix, matrix.values.T)


def _test_outliers(share: float) -> Iterator[Case]:
    """That share of the weights is zero, or far larger than the rest."""
    random = np.random.default_rng(0)
    factors = random.choice(
        np.array([1, 0, 2**12], np.float32), (_DEPTH, _COLUMNS), p=[1 - share, share / 2, share / 2]
    )
    matrix = _floats(normal(_DEPTH, _COLUMNS) * factors, "bf16", "bf16", by_column=True)
    rows = normal(max(_HEIGHTS), _DEPTH)
    yield _product(matrix, rows, rows @ matrix.values)
    yield from _lookups(matrix, matrix.values.T)


def _test_quantized(bits: int, block: int, scale_type: str) -> Iterator[Case]:
    random = np.random.default_rng([bits, block])
    blocks = _DEPTH // block
    levels = random.integers(2**bits, size=(_COLUMNS, blocks, block), dtype=np.uint8)
    levels[0], levels[1] = 0, 2**bits - 1  # the sums that are likeliest to overflow
    scales = _rounded(normal(_COLUMNS, blocks, 1), scale_type)
    packed = levels if bits == 8 else levels[..., 0::2] | levels[..., 1::2] << 4
    values = ((levels.astype(np.float64) - 2 ** (bits - 1)) * scales).reshape(_COLUMNS, _DEPTH).T
    where = {"offset": 0, "scales_offset": packed.nbytes, "type": _TYPES[scale_type]}
    form = {"depth": _DEPTH, "columns": _COLUMNS, "bits": bits, "block": block}
    matrix = _Matrix(values, packed.tobytes() + _encoded(scales, scale_type), where | form)

    # The kernel rounds each block of a row to 8 bits. These rows are near enough to known levels to leave no doubt.
    row_levels = random.integers(-126, 127, (_DISTINCT_BLOCKS, block))
    row_levels[:, 5] = -127
    row_levels[:3] = [[127], [-127], [0]]
    noise = random.uniform(-0.4, 0.4, row_levels.shape) * (row_levels % 127 != 0)
    steps = random.uniform(0.5, 2, (_DISTINCT_BLOCKS, 1))
    rows = np.resize((row_levels + noise) * steps, (max(_HEIGHTS), _DEPTH)).astype(np.float32)
    yield _product(matrix, rows, np.resize(row_levels * steps, rows.shape) @ values)
    yield from _lookups(matrix, packed.astype(np.float64))


def _test_function(name: str) -> Iterator[Case]:
    """Its second operand is a scalar, one row, and then a row for each row."""
    matrix = _floats(normal(48, 37) / 6)  # small sums, so that a function's bend counts beside their scale
    rows = normal(29, 48)
    after = _formula(("input", 1, 0), (name, 0, 2))
    operands = [np.abs(normal(*shape)) + 1 for shape in ((1,), (37,), (29, 37))]
    steps = [Step([rows, other], _FUNCTIONS[name](rows @ matrix.values, other)) for other in operands]
    yield operator_case("Linear", {**_BARE, **matrix.attributes, "after": after}, steps, matrix.file)


def _test_block(norm: int) -> Iterator[Case]:
    """A norm and its scale, a bias, SiLU of one half times the other, and a residual."""
    matrix = _floats(normal(208, 96) / 8)
    scale, bias = normal(208), normal(96)
    fused: Attributes = {
        "norm": norm,
        "epsilon": 0.25,
        "before": _formula(("input", 1, 0), ("Mul", 0, 2)),
        "bias": 3,
        "gated": 1,
        "after": _formula(("Sigmoid", 0, 0), ("Mul", 0, 2), ("Mul", 3, 1), ("input", 2, 0), ("Add", 4, 5)),
    }
    steps = []
    for height in 1, 29:
        rows = normal(height, 208) + 1
        residual = normal(height, 48)
        centred = rows.astype(np.float64) - (rows.mean(1, keepdims=True, dtype=np.float64) if norm == 2 else 0)
        normed = centred / np.sqrt((centred**2).mean(1, keepdims=True) + 0.25)
        gate, up = np.split(normed * scale @ matrix.values + bias, 2, axis=1)
        steps.append(Step([rows, scale, residual, bias], gate / (1 + np.exp(-gate)) * up + residual))
    yield operator_case("Linear", {**matrix.attributes, **fused}, steps, matrix.file)


def _product(matrix: _Matrix, rows: Array, expected: Array) -> Case:
    steps = [Step([rows[:height]], expected[:height]) for height in _HEIGHTS]
    return operator_case("Linear", {**_BARE, **matrix.attributes}, steps, matrix.file)


def _lookups(matrix: _Matrix, table: Array) -> Iterator[Case]:
    for ids in np.arange(_COLUMNS, dtype=np.int64), np.array([[76, 0], [-1, 33]], np.int32):
        case = operator_case("Lookup", {**matrix.attributes, "gated": 0}, [Step([ids], table[ids])], matrix.file)
        yield case._replace(tolerance=0)


def _floats(values: Array, precision: str = "fp32", stored: str = "fp32", by_column: bool = False) -> _Matrix:
    values = _rounded(values, precision)
    depth, columns = values.shape
    where = {"offset": 64, "type": _TYPES[stored], "by_column": int(by_column)}
    file = bytes(64) + _encoded(values.T if by_column else values, stored)
    return _Matrix(values.astype(np.float64), file, where | {"depth": depth, "columns": columns, "block": 0})


def _rounded(values: Array, precision: str) -> Array:
    """fp32 values that the type holds exactly."""
    if precision == "bf16":
        return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
    return values.astype(np.float16).astype(np.float32) if precision == "fp16" else values


def _encoded(values: Array, stored: str) -> bytes:
    if stored == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return values.astype(np.float16 if stored == "fp16" else np.float32).tobytes()


def _formula(*steps: tuple[str, int, int]) -> list[int]:
    """Its values are numbered: the two arguments, then each step's result."""
    return [number for name, first, second in steps for number in (OPERATIONS.index(name), first, second)]
