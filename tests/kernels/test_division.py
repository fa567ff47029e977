"""How attention divides its work on an emulated H100, as seen from the bytes that each block copies."""

import numpy as np
import pytest

from benchmarks.gpu.attention_cases import Case, Problem, decode
from tests.kernels.host import watch

PROCESSORS = 132
# Llama-3-8B's groups of heads. Small heads and half the groups keep the emulation short.
GROUPED = {"heads": 16, "kv_heads": 4, "head_size": 32}


def busy_blocks(host, case):
    blocks = watch(lambda: Problem(case).check(host))
    return blocks[blocks["copied_bytes"] > 0]


def key_bytes(case):
    """Of one key and its value, in fp16."""
    return 4 * case.head_size


def keys_taken(host, case):
    """By each busy block. Two rows of queries count as a key."""
    return busy_blocks(host, case)["copied_bytes"] / key_bytes(case)


@pytest.mark.parametrize("place", [0, 9, 16])
def test_one_long_sequence_among_short_ones_fills_the_chip(host, place):
    cached = [100] * 16
    cached.insert(place, 8000)
    keys = keys_taken(host, decode(*cached, **GROUPED))
    assert len(keys) >= PROCESSORS
    assert keys.max() <= 128 + 8


def test_blocks_take_equal_shares_of_a_ragged_batch(host, monkeypatch):
    monkeypatch.setenv("SHIM_PROCESSORS", "4")
    cached = [30, 9000, 700, 5, 2500, 64, 4000]
    case = decode(*cached, **GROUPED)
    keys = keys_taken(host, case)
    assert len(keys) >= 32
    assert keys.max() <= 1.05 * keys.mean()
    assert keys.sum() <= 1.05 * sum(cached) * case.kv_heads  # each is read once


def test_an_even_batch_that_nearly_fills_the_chip_is_not_cut(host, monkeypatch):
    monkeypatch.setenv("SHIM_PROCESSORS", "11")  # 33 blocks, at three each
    keys = keys_taken(host, decode(*[2559] * 32, head_size=128))
    assert keys.tolist() == [2560 + 8] * 32


def test_a_window_is_all_that_is_divided(host):
    keys = keys_taken(host, decode(8000, window=1024))
    assert len(keys) >= 8
    assert keys.sum() == 1024 + 8 * len(keys)


@pytest.mark.parametrize(
    ("new", "cached"),
    [
        pytest.param((4,), (6000,), id="guesses"),
        pytest.param((30,), (6000,), id="a short turn"),
        pytest.param((1, 5, 1), (50, 6000, 200), id="guesses beside decoding"),
        pytest.param((1, 40), (6000, 0), id="decoding beside a prompt"),
    ],
)
def test_a_few_new_tokens_are_divided_over_the_keys(host, new, cached):
    keys = keys_taken(host, Case(new, cached, **GROUPED))
    assert len(keys) >= PROCESSORS
    assert keys.max() <= 128 + 64


def test_decoding_beside_a_prompt_pays_for_no_wide_tile(host):
    alone = keys_taken(host, decode(3000)).sum() + keys_taken(host, Case((40,), (0,))).sum()
    assert keys_taken(host, Case((1, 40), (3000, 0))).sum() == alone


@pytest.mark.parametrize(
    ("case", "most_keys"),
    [
        (Case((512,), (512,), heads=32, kv_heads=8, head_size=32), 256),
        (Case((512,), (512,), heads=12, kv_heads=12, head_size=64), 192),
        (Case((512,), (0,), heads=12, kv_heads=12, head_size=64), 128),
    ],
    ids=str,
)
def test_a_chunk_of_512_tokens_fills_the_chip(host, case, most_keys):
    keys = keys_taken(host, case)
    assert len(keys) >= PROCESSORS
    assert keys.max() <= most_keys + 128  # the queries of two tiles


def test_plentiful_tiles_get_a_block_each_and_no_merge(host, monkeypatch):
    monkeypatch.setenv("SHIM_PROCESSORS", "1")
    case = Case((128,), (70,), heads=48, kv_heads=2)
    blocks = watch(lambda: Problem(case).check(host))
    assert np.count_nonzero(blocks["copied_bytes"]) == 48
    assert blocks["launch"].max() == 0


def test_the_grid_does_not_depend_on_the_lengths(host):
    """A CUDA graph replays the grid that it captured."""
    problem = Problem(decode(3000, 3000))
    captured = watch(lambda: problem.run(host))
    problem.cached_lengths[:] = 0, 700
    replayed = watch(lambda: problem.run(host))
    assert captured["launch"].tolist() == replayed["launch"].tolist()
    assert np.count_nonzero(replayed["copied_bytes"]) < np.count_nonzero(captured["copied_bytes"])


def test_decode_loads_the_next_step_while_it_works_on_one(host, monkeypatch):
    monkeypatch.setenv("SHIM_PROCESSORS", "1")
    case = decode(4095, head_size=128)
    blocks = busy_blocks(host, case)
    # All but a block's first step is in flight throughout the step before it.
    assert blocks["overlapped_bytes"].sum() == (4096 - 64 * len(blocks)) * key_bytes(case)
