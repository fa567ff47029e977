"""The C++ sampler chooses Python's tokens from the same logits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twostroke.runtime.sampling import NO_TOKEN_LEFT, NOT_FINITE, Choice, candidates, choose, draw, uniform


def cpp_tokens(build, folder, logits, draws, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    np.float32(logits).tofile(folder / "logits")
    numbers = map(repr, (temperature, top_k, top_p, min_p, draws))
    return [int(word) for word in build.run(folder / "logits", *numbers, program="choose").stdout.split()]


@settings(max_examples=60)
@given(
    seed=st.integers(0, 999),
    vocab=st.sampled_from([1, 7, 300, 5000]),
    decimals=st.sampled_from([0, 6]),  # whole numbers tie
    temperature=st.sampled_from([0.0, 1e-30, 0.3, 1.0, 2.5, 1e30]),
    top_k=st.sampled_from([0, 1, 5, 50, 6000]),
    top_p=st.sampled_from([0.0, 0.1, 0.75, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_every_setting(sanitized, tmp_path_factory, seed, vocab, decimals, temperature, top_k, top_p, min_p):
    logits = (3 * np.random.default_rng(seed).standard_normal(vocab, np.float32)).round(decimals)
    logits[1::5] = -np.inf
    warps = (temperature, top_k, top_p, min_p)
    expected = [choose(logits.copy(), Choice([], 0, counter, *warps)) for counter in range(30)]
    assert cpp_tokens(sanitized, tmp_path_factory.mktemp("logits"), logits, 30, *warps) == expected


@pytest.mark.parametrize("top_p", [1.0, pytest.param(0.99, marks=pytest.mark.full)])
def test_a_whole_vocabulary_where_one_wrong_last_bit_moves_every_boundary(plain, tmp_path, top_p):
    logits = np.random.default_rng(0).normal(-13, 0.001, 150_000).astype(np.float32)
    logits[:9] = np.linspace(-3, 0, 9)
    tokens, weights = candidates(logits, 1.0, 0, top_p, 0.0)
    expected = [tokens[draw(weights, uniform(0, counter))] for counter in range(2000)]
    assert cpp_tokens(plain, tmp_path, logits, 2000, top_p=top_p) == expected


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize(
    ("logits", "code"), [([9, np.nan, 1], NOT_FINITE), ([1, np.inf], NOT_FINITE), ([-np.inf] * 2, NO_TOKEN_LEFT)]
)
def test_logits_that_are_not_finite_never_become_a_token(plain, tmp_path, logits, code, temperature):
    assert cpp_tokens(plain, tmp_path, logits, 1, temperature) == [code]
