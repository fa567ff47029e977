"""Known answers for Experts, from numpy in float64."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from twostroke.bundle import wire
from twostroke.cpu_kernels.self_test.cases import (
    Array,
    Case,
    Step,
    Test,
    normal,
    operator_case,
)

_ROUTES = ([2], [0] * 5 + [2] * 14 + [1] * 101)  # a decode step; then short tiles, and several groups of them
_EXPERTS = 3
ALPHA = 1.702
BETA = 1.0
LIMIT = 1.5


def tests() -> Iterator[Test]:
    for activation, name in enumerate(("SwiGLU", "GEGLU", "squared ReLU")):
        yield f"experts with {name}", partial(_test, activation, 0)
    for bits in 8, 4:
        yield f"int{bits} experts", partial(_test, 0, bits)


def _test(activation: int, bits: int) -> Iterator[Case]:
    width = 64 if bits else 80  # a last panel that is half full
    inner = 32 if bits else 48
    attributes: dict[str, int | float] = {"activation": activation, "alpha": ALPHA, "beta": BETA, "limit": LIMIT}
    attributes |= {"experts": _EXPERTS, "width": width, "inner": inner, "biased": 1}
    attributes |= {"type": wire.FLOAT, "bits": bits, "block": 32 if bits else 0}
    shapes = {"gate_up": (inner if activation == 2 else 2 * inner, width), "down": (width, inner)}
    file = b""
    matrices = []
    for name, shape in shapes.items():
        values, parts = _quantized(shape, bits) if bits else _floats(shape)
        matrices.append(values)
        for kind, part in zip(("offset", "scales_offset"), parts, strict=False):
            attributes |= {f"{name}_{kind}": len(file), f"{name}_{kind}_stride": part[0].nbytes}
            file += part.tobytes()
    biases = [normal(_EXPERTS, outputs) for outputs, _ in shapes.values()]

    steps = []
    for in_order in _ROUTES:
        route = np.random.default_rng(0).permutation(in_order)
        rows = normal(len(route), width)
        sums = np.einsum("ri,roi->ro", rows, matrices[0][route]) + biases[0][route]
        expected = np.einsum("ri,roi->ro", activate(sums, activation), matrices[1][route]) + biases[1][route]
        steps.append(Step([rows, np.eye(_EXPERTS, dtype=np.float32)[route], *biases], expected))
    case = operator_case("Experts", attributes, steps, file)
    # Each quantized product rounds its rows to 8 bits. Linear's tests check those same products exactly.
    yield case._replace(tolerance=0.02) if bits else case


def _floats(shape: tuple[int, int]) -> tuple[Array, list[Array]]:
    """The weights, and what is stored of them. One expert fits in bf16, one in fp16, and one in neither."""
    values = normal(_EXPERTS, *shape) / np.float32(8)
    values[0] = np.round(values[0] * 64) / 64
    values[1] = values[1].astype(np.float16)
    return values.astype(np.float64), [values]


def _quantized(shape: tuple[int, int], bits: int) -> tuple[Array, list[Array]]:
    levels = np.random.default_rng(bits).integers(2**bits, size=(_EXPERTS, *shape), dtype=np.uint8)
    scales = normal(_EXPERTS, shape[0], shape[1] // 32) / np.float32(2 ** (bits + 1))
    packed = levels if bits == 8 else levels[..., 0::2] | levels[..., 1::2] << 4
    return (levels.astype(np.float64) - 2 ** (bits - 1)) * scales.repeat(32, axis=2), [packed, scales]


def activate(sums: Array, activation: int) -> Array:
    """The activations are numbered as the kernel has them."""
    gate = sums[:, 0::2]
    up = sums[:, 1::2]
    activated: Array
    if activation == 0:
        gate = np.minimum(gate, LIMIT)
        activated = gate / (1 + np.exp(-ALPHA * gate)) * (np.clip(up, -LIMIT, LIMIT) + BETA)
    elif activation == 1:
        activated = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    else:
        activated = np.maximum(sums, 0) ** 2
    return activated
