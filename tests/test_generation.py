import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import twostroke
from tests.families import family
from tests.helpers import assert_close, edit_json, reseal, stored_weight, tokens, torch_generate, torch_logits
from tests.tiny import LENGTH
from twostroke import RequestError
from twostroke.runtime.backends.onnxruntime.memory import HostMemory

PROMPTS = [tokens(1), tokens(40), [5, 2, 7, 2], tokens(7), tokens(19)]  # 2 is the end token
GREEDY = [
    {"max_new_tokens": 30},
    {},
    {"max_length": 50},
    {"max_new_tokens": 30, "repetition_penalty": 1.7},
    {"max_new_tokens": 30, "eos_token_id": list(range(100, 130))},
    {"max_new_tokens": 30, "eos_token_id": list(range(100, 200)), "min_new_tokens": 6},
    {"max_new_tokens": 30, "eos_token_id": list(range(100, 200)), "min_length": 12},
    {"max_new_tokens": 5, "forced_bos_token_id": 9, "forced_eos_token_id": 11},
    {"max_new_tokens": 5, "suppress_tokens": list(range(100)), "begin_suppress_tokens": list(range(100, 300))},
]


@pytest.fixture(scope="module")
def model(load):
    return load(max_batch=3)


@pytest.mark.parametrize("options", GREEDY, ids=lambda options: "+".join(options))
def test_greedy_output_is_transformers_for_more_prompts_than_fit(model, options):
    ends = np.ravel(options.get("eos_token_id", 2))
    for prompt, result in zip(PROMPTS, model.generate(PROMPTS, **options), strict=True):
        assert result.token_ids == torch_generate(family("llama"), prompt, **options)
        assert result.finish_reason == ("stop" if result.token_ids[-1] in ends else "length")


def test_an_empty_prompt_starts_from_the_callers_start_token(model):
    assert model.generate("", bos_token_id=7).token_ids == model.generate([7]).token_ids


def test_a_seed_gives_the_same_tokens_in_any_row_and_no_seed_does_not(model):
    options = {"do_sample": True, "top_p": 0.95, "temperature": 1.2, "min_new_tokens": 20}
    alone = model.generate(PROMPTS[3], seed=1, **options)
    assert model.generate(PROMPTS, seed=1, **options)[3] == alone
    assert model.generate(PROMPTS[3], seed=2, **options) != alone
    assert model.generate(PROMPTS[3], **options) != model.generate(PROMPTS[3], **options)


def test_text_streams_and_stops(model):
    options = {"max_new_tokens": 60, "min_new_tokens": 60}
    whole = model.generate("the fox", **options)
    assert whole.text == model.tokenizer.decode(whole.token_ids)
    assert "".join(model.stream("the fox", **options)) == whole.text
    stop = whole.text[20:23]
    stopped = model.generate("the fox", stop=["never seen", stop], **options)
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert "".join(model.stream("the fox", stop=stop, **options)) == stopped.text


def test_a_dropped_stream_gives_up_its_row(load):
    model = load(max_batch=1)
    next(model.stream("the fox", min_new_tokens=100))
    assert model.generate(PROMPTS[3]).token_ids == torch_generate(family("llama"), PROMPTS[3])


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(model.generate, PROMPTS)) == model.generate(PROMPTS)


def test_arrays_are_prompts(model):
    assert model.generate(np.array([tokens(4), tokens(4, 1)])) == model.generate([tokens(4), tuple(tokens(4, 1))])
    assert_close(model.forward(np.array(tokens(4))), torch_logits(family("llama"), tokens(4)))


def test_the_whole_length_can_be_used(model):
    assert len(model.generate(tokens(LENGTH - 3), eos_token_id=None).token_ids) == 3


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([[1], []], {}, "prompt 2 of 2.*empty"),
        (tokens(LENGTH + 1), {}, "161 tokens, and this model holds 160"),
        (tokens(LENGTH - 5), {"max_new_tokens": 6}, "lower max_new_tokens to 5"),
        ([320], {}, "320 is out of range"),
        ([-1], {}, "-1 is out of range"),
        ([1.5], {}, "integer token ids"),
        (None, {}, "integer token ids"),
        ("\udc80", {}, "Unicode"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens"),
        ([1], {"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"do_sample": True, "temperature": 0}, "temperature"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"eos_token_id": 999}, "eos_token_id"),
        ([1], {"stop": ""}, "stop"),
        ([1], {"max_tokens": 3}, "Did you mean max_new_tokens"),
        ([1], {"bad_words_ids": [[4]]}, "bad_words_ids.*not supported"),
        ([1], {"suppress_tokens": list(range(320))}, "no token to choose"),
    ],
)
def test_a_bad_request_names_its_cause_and_the_next_one_works(model, prompt, options, words):
    before = model.generate([1], max_new_tokens=2)
    with pytest.raises(RequestError, match=words):
        model.generate(prompt, **options)
    assert model.generate([1], max_new_tokens=2) == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_batch": 0}, "max_batch"),
        ({"threads": 1.5}, "threads"),
        ({"max_length": LENGTH + 1}, "holds 160"),
        ({"cache_bytes": 10}, "cache_bytes"),
        ({"backend": "torch"}, "no backend"),
        ({"device": "cuda"}, "device"),
    ],
)
def test_bad_load_options_are_named(exported, options, words):
    with pytest.raises(twostroke.TwostrokeError, match=words):
        twostroke.load(exported(), **options)


def test_generation_config_is_honoured(bundle):
    settings = {"max_new_tokens": 25, "repetition_penalty": 1.5, "eos_token_id": [2, *range(100, 120)]}
    (bundle / "generation_config.json").write_text(json.dumps(settings))
    for prompt, result in zip(PROMPTS, twostroke.load(bundle).generate(PROMPTS), strict=True):
        assert result.token_ids == torch_generate(family("llama"), prompt, **settings)


def test_generation_config_is_refused_by_name_until_the_caller_turns_it_off(bundle):
    expected = twostroke.load(bundle).generate([1])
    edit_json(bundle / "generation_config.json", guidance_scale=2.0)
    model = twostroke.load(bundle)
    with pytest.raises(RequestError, match=r"guidance_scale=2\.0, from the model's generation_config\.json"):
        model.generate([1])
    assert model.generate([1], guidance_scale=1) == expected


def test_nan_logits_raise_and_spare_other_requests(bundle):
    expected = twostroke.load(bundle).generate([8], max_new_tokens=3)
    stored_weight(bundle, "embed_tokens")[9] = np.nan
    reseal(bundle)
    model = twostroke.load(bundle)
    with pytest.raises(twostroke.TwostrokeError, match="NaN"):
        model.generate([[8], [7, 9, 7]])
    assert model.generate([8], max_new_tokens=3) == expected


def test_running_out_of_memory_half_way_through_growing_the_cache_spoils_nothing(exported, monkeypatch):
    monkeypatch.setenv("TWOSTROKE_CPU_KERNELS", "0")  # only the dense cache grows
    model = twostroke.load(exported(), threads=1)
    allocate = HostMemory.zeros
    calls = itertools.count()
    model.generate(tokens(3), max_new_tokens=1)

    def failing(self, shape):
        if next(calls) == 2:
            raise twostroke.TwostrokeError("no memory")
        return allocate(self, shape)

    monkeypatch.setattr(HostMemory, "zeros", failing)
    with pytest.raises(twostroke.TwostrokeError, match="no memory"):
        model.generate(tokens(70))
    options = {"max_new_tokens": 90, "min_new_tokens": 90}
    assert model.generate(tokens(3), **options).token_ids == torch_generate(family("llama"), tokens(3), **options)


def test_a_closed_model_says_so(load):
    with load() as model:
        model.generate([1])
    with pytest.raises(twostroke.TwostrokeError, match="closed"):
        model.generate([1])


def test_a_sampling_option_that_does_nothing_is_pointed_out_at_the_callers_line(exported):
    with twostroke.load(exported()) as model, pytest.warns(UserWarning, match="top_p has no effect") as caught:
        model.generate([1], top_p=0.5, max_new_tokens=1)
    assert caught[0].filename == __file__
