"""Known answers for Attention, from numpy in float64."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from twostroke.cpu_kernels import PAGE_SIZE, page_words
from twostroke.cpu_kernels.self_test.cases import (
    Array,
    Case,
    Step,
    Test,
    normal,
    operator_case,
    pack,
)

# Where each of three sequences' chunks end: around the edges of vectors, panels, blocks and spans of keys.
_CUTS = (
    (0, 1, 2, 15, 16, 17, 18, 64, 65, 66),
    (0, 255, 256, 257, 258, 290, 511, 512, 513, 530),
    (0, 33, 34, 97, 98, 100, 103, 104, 300, 301),
)
_LONG_CUTS = ((0, 1020, 1021, 1030, 1031, 1152, 1153, 1154),)  # where spans grow past one block
# By the cache's bits. In 16, a block's 64 weights are each rounded by up to 2^-16.
_TOLERANCES = {32: 1e-5, 16: 1e-3}
_PAST_KEY, _PAST_VALUE = 6, 7  # among the inputs


class _Layer(NamedTuple):
    """The node's attributes."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    softcap: float = 0.0
    causal: int = 1
    joined: int = 0  # whether queries, keys and values come side by side in one tensor
    sinks: int = 0


class _Sequence(NamedTuple):
    queries: Array  # [tokens, heads * head_size]
    keys: Array  # [tokens, kv_heads * head_size]
    values: Array
    cosines: Array  # [tokens, head_size / 2]
    sines: Array


def tests() -> Iterator[Test]:
    yield "attention", partial(_test_cached, _Layer(2, 2, 64, 0.2, joined=1), False)
    yield "grouped attention with RoPE", partial(_test_cached, _Layer(6, 2, 32, 0.3), True)
    yield "attention in a window", partial(_test_cached, _Layer(2, 1, 80, 0.2, window=5), False)
    yield "attention with a softcap", partial(_test_cached, _Layer(2, 1, 96, 0.2, 270, 3.0, joined=1), True)
    yield "attention with the widest heads", partial(_test_cached, _Layer(1, 1, 256, 0.1), True)
    yield "an encoder's attention", partial(_test_uncached, _Layer(3, 3, 16, 0.5, causal=0))
    yield "attention in a two-sided window", partial(_test_uncached, _Layer(2, 2, 16, 0.5, window=9, causal=0))
    yield "attention without a cache", partial(_test_uncached, _Layer(4, 2, 128, 0.1, window=40, joined=1))
    yield "attention with sinks", partial(_test_cached, _Layer(6, 2, 32, 0.3, softcap=3.0, sinks=1), True)
    yield "attention with sinks and no cache", partial(_test_uncached, _Layer(3, 1, 16, 0.5, sinks=1))
    yield "attention over long spans", partial(_test_cached, _Layer(1, 1, 16, 0.5), False, cuts=_LONG_CUTS)
    yield "a 16-bit cache", partial(_test_cached, _Layer(3, 1, 64, 0.2, joined=1), True, bits=16)
    yield "a 16-bit cache in a window", partial(_test_cached, _Layer(2, 2, 112, 0.2, 70, 3.0, sinks=1), False, bits=16)


def _test_cached(
    layer: _Layer, rotates: bool, cuts: tuple[tuple[int, ...], ...] = _CUTS, bits: int = 32
) -> Iterator[Case]:
    """Prompts' chunks and decoded tokens side by side, over a cache that starts full of NaN."""
    sequences = [_sequence(layer, own[-1]) for own in cuts]
    width = -(-max(map(max, cuts)) // PAGE_SIZE)
    page_table = np.random.default_rng(0).permutation(len(cuts) * width).astype(np.int32).reshape(-1, width)
    shape = (page_table.size, layer.kv_heads, page_words(layer.head_size, bits))
    cache = [np.full(shape, np.nan, np.float32) for _ in "kv"]
    expected = [_attend(layer, sequence, rotates) for sequence in sequences]
    steps = []
    for starts, stops in pairwise(np.transpose(cuts).astype(np.int32)):
        packed = _Sequence(*(pack(tensors, starts, stops) for tensors in zip(*sequences, strict=True)))
        tables = [packed.cosines, packed.sines] if rotates else []
        rest = [starts.copy(), page_table, *cache, *tables, *_sinks(layer)]
        steps.append(Step([*_inputs(layer, packed, stops - starts), *rest], pack(expected, starts, stops)))
    case = operator_case("Attention", layer._asdict(), steps, in_place=(_PAST_KEY, _PAST_VALUE))
    yield case._replace(tolerance=_TOLERANCES[bits])


def _test_uncached(layer: _Layer) -> Iterator[Case]:
    lengths = np.array([1, 70, 7, 33, 2, 131])
    sequences = [_sequence(layer, length) for length in lengths.tolist()]
    packed = _Sequence(*map(np.concatenate, zip(*sequences, strict=True)))
    feed = [*_inputs(layer, packed, lengths), *_sinks(layer)]
    expected = np.concatenate([_attend(layer, sequence, rotates=False) for sequence in sequences])
    yield operator_case("Attention", layer._asdict(), [Step(feed, expected)])


def _sequence(layer: _Layer, length: int) -> _Sequence:
    queries = normal(length, layer.heads * layer.head_size)
    keys, values = (normal(length, layer.kv_heads * layer.head_size, seed=seed) for seed in (1, 2))
    angles = normal(length, layer.head_size // 2)
    return _Sequence(queries, keys, values, np.cos(angles), np.sin(angles))


def _sinks(layer: _Layer) -> list[Array]:
    return [np.linspace(-1, 6, layer.heads, dtype=np.float32)] if layer.sinks else []


def _inputs(layer: _Layer, packed: _Sequence, lengths: Array) -> list[Array]:
    rows = [packed.queries, packed.keys, packed.values]
    if layer.joined:
        rows = [np.hstack(rows)] * 3
    return [*rows, np.cumsum([0, *lengths], dtype=np.int32)]


def _attend(layer: _Layer, sequence: _Sequence, rotates: bool) -> Array:
    length = len(sequence.queries)

    def by_head(rows: Array, rotated: bool) -> Array:
        """[heads, tokens, head_size]"""
        heads = rows.astype(np.float64).reshape(length, -1, layer.head_size).swapaxes(0, 1)
        if rotated:
            low, high = np.split(heads, 2, axis=-1)
            cosines, sines = sequence.cosines, sequence.sines
            heads = np.concatenate([low * cosines - high * sines, high * cosines + low * sines], axis=-1)
        return heads.repeat(layer.heads // len(heads), axis=0)

    scores = by_head(sequence.queries, rotates) @ by_head(sequence.keys, rotates).swapaxes(1, 2) * layer.scale
    if layer.softcap:
        scores = layer.softcap * np.tanh(scores / layer.softcap)
    highest = scores.max(-1, keepdims=True)
    weights = np.exp(scores - highest)
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    weights *= abs(distance) < (layer.window or length)
    if layer.causal:
        weights *= distance >= 0
    total = weights.sum(-1, keepdims=True)
    for sinks in _sinks(layer):
        total += np.exp(sinks[:, None, None] - highest)
    mixed: Array = weights / total @ by_head(sequence.values, False)
    return mixed.swapaxes(0, 1).reshape(length, -1)
