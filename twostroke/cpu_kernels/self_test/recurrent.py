"""Known answers for Convolution, DeltaRule and Softplus, from numpy in float64."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from twostroke.cpu_kernels.self_test.cases import (
    Array,
    Attributes,
    Case,
    FinalState,
    Step,
    Test,
    normal,
    operator_case,
    pack,
)

Reference = Callable[..., tuple[Array, Array]]  # from one sequence's tensors, to its outputs and its last state

# Where each of three sequences' chunks end. Some are shorter than a convolution's history, and one is empty.
_CUTS = ((0, 1, 2, 3, 20), (0, 17, 18, 20, 21), (0, 2, 2, 13, 14))
_PAST = 4  # among the inputs


class Convolution(NamedTuple):
    """The node's attributes."""

    channels: int
    width: int
    dilation: int = 1
    silu: int = 0


class DeltaRule(NamedTuple):
    """The node's attributes, but for where its queries, keys and values lie."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    decays_by_key: int = 0
    normalizes: int = 0
    scale: float = 0.7
    epsilon: float = 0.1


def tests() -> Iterator[Test]:
    yield "a convolution", partial(_test_convolution, Convolution(160, 4, silu=1), False)
    yield "a dilated convolution with a bias", partial(_test_convolution, Convolution(77, 3, dilation=3), True)
    yield "the delta rule", partial(_test_delta_rule, DeltaRule(2, 4, 128, 64, normalizes=1), True)
    yield "the delta rule with ragged heads", partial(_test_delta_rule, DeltaRule(2, 6, 12, 13, normalizes=1), True)
    yield "the delta rule with a decay for each key", partial(_test_delta_rule, DeltaRule(2, 2, 20, 32, 1, 1), True)
    yield "a gated state", partial(_test_delta_rule, DeltaRule(1, 3, 48, 24), False)
    yield "a gated state with a decay for each key", partial(_test_delta_rule, DeltaRule(1, 70, 20, 1, 1), False)
    yield "softplus", _test_softplus


def convolve(layer: Convolution, weight: Array, bias: Array | float, x: Array) -> tuple[Array, Array]:
    history = (layer.width - 1) * layer.dilation
    padded = np.vstack([np.zeros((history, layer.channels)), x])
    taps = [padded[tap * layer.dilation :][: len(x)] * weight[:, 0, tap] for tap in range(layer.width)]
    sums = np.sum(taps, axis=0) + bias
    return sums / (1 + np.exp(-sums)) if layer.silu else sums, padded[-history:].T


def scan(
    layer: DeltaRule, queries: Array, keys: Array, values: Array, decays: Array, betas: Array | None = None
) -> tuple[Array, Array]:
    def for_each_value_head(rows: Array) -> Array:
        """[tokens, value_heads, 1, key_size]"""
        heads = rows.astype(np.float64).reshape(len(rows), layer.key_heads, 1, layer.key_size)
        if layer.normalizes:
            heads /= np.sqrt(np.square(heads).sum(-1, keepdims=True) + layer.epsilon)
        return heads.repeat(layer.value_heads // layer.key_heads, axis=1)

    queries = for_each_value_head(queries)
    state = np.zeros((layer.value_heads, layer.value_size, layer.key_size))
    outputs = []
    for token, key in enumerate(for_each_value_head(keys)):
        state *= np.exp(decays[token].astype(np.float64)).reshape(layer.value_heads, 1, -1)
        gain = values[token].reshape(layer.value_heads, layer.value_size)
        if betas is not None:
            gain = betas[token][:, None] * (gain - (state * key).sum(-1))
        state += gain[..., None] * key
        outputs.append(layer.scale * (state * queries[token]).sum(-1))
    return np.stack(outputs), state


def _test_convolution(layer: Convolution, has_bias: bool) -> Iterator[Case]:
    weight = normal(layer.channels, 1, layer.width)
    bias = normal(layer.channels)
    reference = partial(convolve, layer, weight, bias if has_bias else 0.0)
    sequences = [[normal(cuts[-1], layer.channels)] for cuts in _CUTS]
    constants = [weight, bias] if has_bias else [weight]
    yield _in_chunks("Convolution", layer._asdict(), sequences, constants, reference)


def _test_delta_rule(layer: DeltaRule, has_beta: bool) -> Iterator[Case]:
    """The queries, keys and values are columns of one tensor."""
    key_width = layer.key_heads * layer.key_size
    width = 2 * key_width + layer.value_heads * layer.value_size
    sequences = []
    for *_, length in _CUTS:
        decays = -np.abs(normal(length, layer.value_heads, layer.key_size if layer.decays_by_key else 1)) / 4
        betas = np.abs(np.tanh(normal(length, layer.value_heads)))
        sequences.append([*[normal(length, width)] * 3, decays, *[betas] * has_beta])

    def reference(joined: Array, _keys: Array, _values: Array, *gates: Array) -> tuple[Array, Array]:
        queries, keys, values = np.split(joined, [key_width, 2 * key_width], axis=1)
        return scan(layer, queries, keys, values, *gates)

    attributes = layer._asdict() | {"starts": [0, key_width, 2 * key_width], "strides": [width] * 3}
    yield _in_chunks("DeltaRule", attributes, sequences, [], reference)


def _test_softplus() -> Iterator[Case]:
    """Each answer is held to its own size, however small."""
    x = np.linspace(-70, 70, 9001, dtype=np.float32)
    case = operator_case("Softplus", {}, [Step([x], np.logaddexp(0, x.astype(np.float64)))])
    yield case._replace(is_relative=True)


def _in_chunks(
    op_type: str, attributes: Attributes, sequences: list[list[Array]], constants: list[Array], reference: Reference
) -> Case:
    """Prompts' chunks and decoded tokens side by side. Each is written to a new slot of a pool that is full of NaN."""
    outputs, states = zip(*(reference(*tensors) for tensors in sequences), strict=True)
    cuts = np.transpose(_CUTS).astype(np.int32)  # [steps + 1, sequences]
    slots = np.random.default_rng(0).permutation(cuts.size).astype(np.int32).reshape(cuts.shape)
    pool = np.full((slots.size, *states[0].shape), np.nan, np.float32)
    steps = []
    for (starts, stops), (read, write) in zip(pairwise(cuts), pairwise(slots), strict=True):
        offsets = np.cumsum([0, *(stops - starts)], dtype=np.int32)
        packed = [pack(tensors, starts, stops) for tensors in zip(*sequences, strict=True)]
        inputs = [offsets, starts.copy(), read, write, pool, *packed, *constants]
        steps.append(Step(inputs, pack(outputs, starts, stops)))
    never_written = slots[0]
    final = FinalState(
        _PAST, [*slots[-1].tolist(), *never_written.tolist()], np.concatenate([states, pool[never_written]])
    )
    return operator_case(op_type, attributes, steps, in_place=[_PAST])._replace(states=[final])
