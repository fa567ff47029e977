"""Penalties, biases and log-probabilities, against torch's logits."""

import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch

import twostroke
from tests.families import family
from tests.helpers import lengths, tokens, torch_logits
from tests.tiny import tiny_model
from twostroke import RequestError
from twostroke.export import export_model


@pytest.fixture(scope="module")
def model(load):
    return load()


def torch_logprobs(token_ids):
    return torch.tensor(torch_logits(family("llama"), token_ids)).log_softmax(-1)


@pytest.mark.parametrize(("presence", "frequency"), [(0, 0), (1.5, 0), (0, 0.4), (-1, 0.5)])
@pytest.mark.parametrize("more", [{}, {"prompt_lookup_num_tokens": 3}])
def test_penalties_count_generated_tokens_and_a_bias_is_added(model, presence, frequency, more):
    prompt = [7, 8, 7]
    bias = {7: 6.0, 8: 5.0, 2: -100.0}
    expected = []
    for _ in range(16):
        logits = torch_logits(family("llama"), prompt + expected)[-1]
        for token, value in bias.items():
            logits[token] += value
        for token, count in Counter(expected).items():
            logits[token] -= presence + count * frequency
        expected.append(int(logits.argmax()))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    assert model.generate(prompt, max_new_tokens=16, **options, **more).token_ids == expected


def test_each_beam_is_penalised_for_its_own_tokens(model):
    def penalise(token_ids, scores):
        np.subtract.at(scores, token_ids[1:], 2.0)
        return scores

    options = {"num_beams": 3, "num_return_sequences": 3, "logit_bias": {7: 5, 8: 5}, **lengths(8)}
    expected = [each.token_ids for each in model.generate([7], logits_processors=[penalise], **options)]
    assert [each.token_ids for each in model.generate([7], frequency_penalty=2.0, **options)] == expected


def test_the_command_takes_a_bias_as_json(exported, cli):
    _, out, _ = cli("generate", exported(), "the", "--logit-bias", '{"9": 100}', "--top-logprobs", 2, "--json")
    (result,) = json.loads(out)
    assert (set(result["token_ids"]), len(result["top_logprobs"][0])) == ({9}, 2)


@pytest.mark.parametrize(
    "options",
    [{"logit_bias": {320: 1}}, {"logit_bias": {-1: 1}}, {"logit_bias": {1: float("nan")}}, {"top_logprobs": 321}],
)
def test_a_bad_value_is_named(model, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        model.generate([1], **options)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "temperature": 3.0, "repetition_penalty": 2.0}, {"num_beams": 2}]
)
def test_logprobs_are_the_models_own(model, options):
    result = model.generate(tokens(4), logprobs=True, **lengths(6), **options)
    expected = torch_logprobs(tokens(4) + result.token_ids)[3:-1]
    assert result.logprobs == pytest.approx(expected[range(6), result.token_ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"logit_bias": {9: 100}}])
def test_top_logprobs_are_the_models_own(model, options):
    result = model.generate(tokens(4), top_logprobs=3, **lengths(5), **options)
    expected = torch_logprobs(tokens(4) + result.token_ids)[3:-1].topk(3)
    assert [list(each) for each in result.top_logprobs] == expected.indices.tolist()
    np.testing.assert_allclose([list(each.values()) for each in result.top_logprobs], expected.values, atol=1e-4)


def test_score_gives_each_token_after_the_first(model):
    prompts = [tokens(150, seed) for seed in range(5)] + [[4]]  # more than a step holds
    for prompt, score in zip(prompts, model.score(prompts, top_logprobs=2), strict=True):
        expected = torch_logprobs(prompt)[:-1]
        assert score.logprobs == pytest.approx(expected[range(len(expected)), prompt[1:]].tolist(), abs=1e-4)
        assert [list(each) for each in score.top_logprobs] == expected.topk(2).indices.tolist()
    assert model.score("the fox").token_ids == model.tokenizer.encode("the fox").ids


@pytest.mark.full
def test_score_holds_one_steps_logits_at_a_time(tmp_path):
    source = tiny_model("llama", vocab_size=8192, max_position_embeddings=4096)
    model = twostroke.load(export_model(source, tmp_path, "cpu", progress=False), threads=1)
    tracemalloc.start()
    model.score(tokens(4096))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * 512 * 8192 * 4
