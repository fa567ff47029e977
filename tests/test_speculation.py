import numpy as np
import pytest

import twostroke
from tests.families import family
from tests.helpers import computed, lengths, tokens, torch_generate, torch_logits, watching
from tests.tiny import LENGTH
from twostroke import RequestError

PROMPTS = [tokens(5) * 3, tokens(30), [7]]
FEW = {"suppress_tokens": list(range(6, 320))}  # a text of few tokens repeats itself, so lookup finds guesses


@pytest.fixture(scope="module")
def model(load):
    return load()


@pytest.fixture(params=["lookup", "draft"])
def guessing(request, exported):
    if request.param == "lookup":
        return {"prompt_lookup_num_tokens": 5}
    return {"draft_model": exported()}  # it ignores the options, so under them its guesses are often wrong


@pytest.mark.parametrize(
    "options", [{}, FEW, FEW | {"repetition_penalty": 1.2, "eos_token_id": 5, "min_new_tokens": 9}]
)
def test_greedy_output_is_unchanged(model, guessing, options):
    options = {"max_new_tokens": 25} | options
    results = model.generate(PROMPTS, **guessing, **options)
    assert [each.token_ids for each in results] == [torch_generate(family("llama"), p, **options) for p in PROMPTS]


def test_a_seed_gives_the_same_sample_with_and_without_guesses(model, guessing):
    options = {"do_sample": True, "seed": 5, "temperature": 0.5, **FEW, **lengths(25)}
    assert model.generate(PROMPTS, **guessing, **options) == model.generate(PROMPTS, **options)


def test_right_guesses_save_steps_up_to_the_very_end_of_the_context(model, exported):
    prompt = tokens(LENGTH - 21)
    with watching(model) as batches:
        result = model.generate(prompt, draft_model=twostroke.load(exported()), max_new_tokens=21, eos_token_id=None)
    assert len(batches) == 1 + 20 // 5
    assert result.token_ids == torch_generate(family("llama"), prompt, max_new_tokens=21, eos_token_id=None)


def test_sampling_keeps_the_models_distribution(exported):
    """A chi-squared test of three sampled tokens, the last two of which meet guesses, against torch's probabilities."""
    model = twostroke.load(exported(), threads=1, max_batch=64)
    allowed = [3, 4, 5]
    count = 3000
    prompt = [3, 3, 4, 3, 5, 4, 4, 5, 5, 3, 4, 5, 3, 3]
    options = {"do_sample": True, "temperature": 2.0, "suppress_tokens": sorted(set(range(320)) - set(allowed))}
    with watching(model) as batches:
        results = model.generate(
            prompt, seed=0, num_return_sequences=count, prompt_lookup_num_tokens=2, max_new_tokens=3, **options
        )
    assert sum((batch.query_lengths == 2).sum() for batch in batches) > count / 2
    expected = {(): 1.0}
    for _ in range(3):
        weights = {
            start: np.exp(torch_logits(family("llama"), [*prompt, *start])[-1, allowed] / 2) for start in expected
        }
        expected = {
            (*s, t): p * w / weights[s].sum()
            for s, p in expected.items()
            for t, w in zip(allowed, weights[s], strict=True)
        }
    found = [tuple(each.token_ids) for each in results]
    statistic = sum((found.count(text) - count * p) ** 2 / (count * p) for text, p in expected.items())
    assert statistic < 54.05  # 26 degrees of freedom, at 0.001


def test_a_draft_with_another_vocabulary_is_refused(model, exported):
    with pytest.raises(RequestError, match="another vocabulary"):
        model.generate([1], draft_model=exported("gpt2"))
    with pytest.raises(RequestError, match="another language model"):
        model.generate([1], draft_model=model)


@pytest.mark.parametrize(("own", "drafts"), [(False, None), (False, True), (True, False)])
def test_without_prefix_reuse_a_draft_reuses_only_its_own_requests_work(exported, own, drafts):
    model = twostroke.load(exported(), prefix_reuse=own)
    given = exported() if drafts is None else twostroke.load(exported(), prefix_reuse=drafts)
    model.generate([1], draft_model=given)
    (draft,) = model._drafts.values() or [given]
    counts = []
    for _ in range(2):
        with watching(draft) as batches:
            model.generate(tokens(100), draft_model=given, **lengths(20))
        counts.append(computed(batches))
    assert 100 < counts[0] == counts[1] <= 120
