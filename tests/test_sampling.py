import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from twostroke.runtime.sampling import candidates, draw


@given(
    seed=st.integers(0, 999),
    vocab=st.sampled_from([1, 7, 300, 5000]),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 5, 50, 6000]),
    top_p=st.sampled_from([0.0, 0.1, 0.75, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_kept_set_and_its_probabilities_are_transformers(seed, vocab, temperature, top_k, top_p, min_p):
    logits = 3 * np.random.default_rng(seed).standard_normal(vocab, np.float32)
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    warpers += [transformers.MinPLogitsWarper(min_p)] if min_p else []
    scores = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits)[None].double())[0]
    tokens, weights = candidates(logits, temperature, top_k, top_p, min_p)
    assert tokens.tolist() == scores.isfinite().nonzero()[:, 0].tolist()
    np.testing.assert_allclose(weights / weights.sum(), scores.softmax(0)[tokens], rtol=1e-4, atol=1e-12)


def test_ties_follow_transformers():
    logits = np.zeros(8, np.float32)
    assert len(candidates(logits, 1.0, 3, 1.0, 0.0)[0]) == 8
    assert len(candidates(logits, 1.0, 0, 0.5, 0.0)[0]) == 4


def test_a_tiny_temperature_is_greedy():
    tokens, weights = candidates(np.float32([1, 50, 3]), 1e-40, 0, 1.0, 0.0)
    assert tokens[draw(weights, 0.99)] == 1


@pytest.mark.parametrize("size", [3, 256, 700])
def test_draw_follows_the_weights_and_never_picks_a_zero(size):
    weights = np.random.default_rng(0).random(size, np.float32)
    weights[::2] = 0
    points = [*np.linspace(0, 1, 20_000, endpoint=False), np.nextafter(1, 0)]
    counts = np.bincount([draw(weights, point) for point in points], minlength=size)
    np.testing.assert_allclose(counts / len(points), weights / weights.sum(), atol=2 / len(points))
    assert not counts[::2].any()
