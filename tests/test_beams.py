import pytest
import torch

from tests.families import family
from tests.helpers import lengths, tokens, torch_generate, watching
from twostroke import RequestError

PROMPTS = [tokens(1), tokens(23), tokens(6)]


@pytest.fixture(scope="module")
def model(load):
    return load()


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 4, "num_return_sequences": 4},
        {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
        {"num_beams": 2, "no_repeat_ngram_size": 1, "renormalize_logits": True, "forced_eos_token_id": 2},
        *(
            {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": list(range(200, 230)), "min_new_tokens": 2}
            | {"early_stopping": stopping, "length_penalty": penalty}
            for stopping, penalty in [(True, 1.0), (False, 2.0), ("never", 1.0), (False, -1.0), ("never", 0.0)]
        ),
    ],
    ids=str,
)
def test_sequences_and_scores_are_transformers(model, options):
    options = options | {"max_new_tokens": 14}
    for prompt, answer in zip(PROMPTS, model.generate(PROMPTS, **options), strict=True):
        ids = torch.tensor([prompt])
        detail = {"return_dict_in_generate": True, "output_scores": True, "attention_mask": torch.ones_like(ids)}
        expected = family("llama").generate(ids, **options, **detail)
        results = answer if isinstance(answer, list) else [answer]
        rows = zip(expected.sequences[:, len(prompt) :].tolist(), (expected.beam_indices >= 0).sum(1), strict=True)
        assert [result.token_ids for result in results] == [row[:length] for row, length in rows]
        assert [result.score for result in results] == pytest.approx(expected.sequences_scores.tolist(), rel=1e-4)


def test_no_repeat_ngram_size_without_beams_is_transformers(model):
    options = {"max_new_tokens": 60, "no_repeat_ngram_size": 1}
    assert model.generate(PROMPTS[2], **options).token_ids == torch_generate(family("llama"), PROMPTS[2], **options)


def test_beams_share_their_prompts_pages(model):
    with watching(model) as batches:
        model.generate(tokens(70), num_beams=4, **lengths(4))
    table = batches[-1].page_table
    assert len(table) == 4
    assert len(set(table[:, -1])) == 4
    assert (table[:, :-1] == table[0, :-1]).all()


def test_a_stop_string_ends_a_beam(model):
    stop = model.generate("the fox", num_beams=3, **lengths(8)).text[2:4]
    results = model.generate("the fox", num_beams=3, num_return_sequences=3, stop=stop, length_penalty=0, **lengths(8))
    assert results[0].finish_reason == "stop"
    assert not any(stop in result.text for result in results)


def test_several_samples_differ_and_repeat(model):
    options = {"do_sample": True, "seed": 0, **lengths(8)}
    samples = model.generate([1], num_return_sequences=3, **options)
    assert len({tuple(each.token_ids) for each in samples}) == 3
    assert samples[0] == model.generate([1], **options)
    assert samples == model.generate([1], num_return_sequences=3, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_beams": 9}, "max_batch"),
        ({"num_beams": 2, "do_sample": True}, "do_sample"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"num_beams": 2, "early_stopping": "soon"}, "early_stopping"),
    ],
)
def test_what_beams_cannot_do_is_refused(model, options, words):
    with pytest.raises(RequestError, match=words):
        model.generate([1], **options)
