import numpy as np
import pytest

from benchmarks.gpu.devices import WrongResultError
from benchmarks.gpu.sampling_cases import (
    CASES,
    LONG_CASES,
    Case,
    check_bias,
    check_greedy,
    make_choices,
    sample,
    seed_for,
)
from tests.kernels.host import watch
from twostroke.errors import TwostrokeError
from twostroke.runtime.sampling import candidates, draw, uniform


@pytest.mark.parametrize("case", [*CASES, *LONG_CASES], ids=str)
def test_keeps_the_host_samplers_set(host, case):
    case.check(host, candidates)


@pytest.mark.parametrize("wrong", [{"top_k": 41}, {"top_k": 39}])
def test_one_token_more_or_fewer_is_noticed(host, wrong):
    with pytest.raises(WrongResultError):
        Case(1000, top_k=40).check(host, lambda logits, **settings: candidates(logits, **settings | wrong))


def test_draws_as_the_host_does_in_any_row(host):
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((48, 777), np.float32)
    logits[random.random(logits.shape) < 0.3] = -np.inf
    options = {"temperature": [1e-40, 0.6, 1, 4], "top_k": [0, 3, 700], "top_p": [0.3, 0.9, 1], "min_p": [0, 0.02]}
    choices = make_choices(
        len(logits),
        seed=random.integers(2**64, size=len(logits), dtype=np.uint64),
        counter=random.integers(2**31, size=len(logits)),
        **{name: random.choice(values, len(logits)) for name, values in options.items()},
    )
    expected = []
    for row, choice in zip(logits, choices, strict=True):
        tokens, weights = candidates(row, *(choice[name].item() for name in options))
        expected.append(tokens[draw(weights, uniform(choice["seed"].item(), choice["counter"].item()))])
    assert sample(host, logits, choices)[0].tolist() == expected
    assert sample(host, logits[::-5], choices[::-5])[0].tolist() == expected[::-5]


def test_top_p_skips_the_segments_that_cannot_matter(host):
    def instructions(tail):
        logits = Case(151_936, tail=tail).logits()[None]
        blocks = watch(lambda: sample(host, logits, make_choices(1, temperature=1, top_p=0.9)))
        return blocks["warp_instructions"][-1]

    # The last pass takes five shuffles for each segment that it reads. The flat tail keeps all 1,187 of them in play.
    assert instructions(tail=5) - instructions(tail=16) >= 5 * 1180


def test_the_ends_of_the_range_draw_no_banned_token(host):
    points = [0, 1 - 2**-53]
    seeds = [seed_for(point, 0) for point in points]
    assert [uniform(seed, 0) for seed in seeds] == points
    choices = make_choices(2, seed=np.uint64(seeds), temperature=1, banned=[0, 1, 199, *[-1] * 5])
    assert sample(host, np.zeros((2, 200), np.float32), choices)[0].tolist() == [2, 198]


def test_a_draw_sees_the_penalty_and_marks_its_token(host):
    logits = np.float32([[0] * 40 + [5, 4], [np.nan] * 42])
    choices = make_choices(2, temperature=1, top_k=1, repetition_penalty=2, seen_row=[1, 0])
    tokens, seen = sample(host, logits, choices, np.uint32([[0, 0], [0, 1 << 8]]))
    assert tokens.tolist() == [41, -1]
    assert seen.tolist() == [[0, 0], [0, 3 << 8]]


@pytest.mark.parametrize("vocab", [100, 5001, 50_257])
def test_greedy(host, vocab):
    check_greedy(host, vocab)


def test_an_empty_vocabulary_is_refused(host):
    with pytest.raises(TwostrokeError, match="count"):
        sample(host, np.zeros((1, 0), np.float32), make_choices(1))


def test_a_bias_is_added_to_its_own_rows_tokens(host):
    check_bias(host)
