"""A decode step is launched before the last one's tokens are read. The stand-in runs only what is waited for."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import twostroke
from tests.helpers import lengths, tokens
from tests.kernels.host import host_library
from twostroke import TwostrokeError
from twostroke.plugins.binding import FeedBack, Kernels
from twostroke.runtime.backends.tensorrt import pool, staging
from twostroke.runtime.sampling import NOT_FINITE

PROMPTS = [tokens(5), tokens(14), tokens(1), tokens(30)]
SAMPLED = {"do_sample": True, "seed": 3, "top_k": 30, "repetition_penalty": 1.3}


@pytest.fixture
def model(gpu, exported, monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_PAGES", 4)
    with twostroke.load(exported("llama", "tensorrt"), max_batch=3) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def on_the_cpu(exported):
    return twostroke.load(exported())


@contextmanager
def traced(model):
    """Yields a list that gains "L" for each launch and "w" for each wait."""
    backend, trace = model._engine.core.backend, []

    def launch(*arguments, launch=backend.launch):
        wait = launch(*arguments)
        trace.append("L")
        return lambda: (trace.append("w"), wait())[1]

    with mock.patch.object(backend, "launch", launch):
        yield trace


def test_each_step_is_launched_before_the_last_is_waited_for(model, on_the_cpu):
    options = SAMPLED | lengths(25) | {"logit_bias": {9: 2}}
    with traced(model) as trace:
        assert model.generate(PROMPTS[:2], **options) == on_the_cpu.generate(PROMPTS[:2], **options)
    assert "".join(trace) == "L" + "Lw" * 23 + "w"  # over the ends of pages, and as the pool grows


@pytest.mark.parametrize("options", [{"frequency_penalty": 0.8}, {"no_repeat_ngram_size": 2}])
def test_a_choice_that_needs_the_last_token_on_the_host_waits_for_it(model, on_the_cpu, options):
    options = options | lengths(9)
    with traced(model) as trace:
        assert model.generate(PROMPTS[0], **options) == on_the_cpu.generate(PROMPTS[0], **options)
    assert "".join(trace) == "Lw" * 8


def test_rows_end_apart_and_others_take_their_place_and_their_prefix(model, on_the_cpu):
    free = on_the_cpu.generate(PROMPTS, **SAMPLED, max_new_tokens=20, eos_token_id=0)
    ends = [free[0].token_ids[4], free[1].token_ids[11], free[3].token_ids[7]]
    options = SAMPLED | {"eos_token_id": ends, "max_new_tokens": 20}
    results = model.generate(PROMPTS, **options)
    assert results == on_the_cpu.generate(PROMPTS, **options)
    assert len({len(each.token_ids) for each in results}) > 2
    # An unread row has written past each answer's end.
    turns = [prompt + each.token_ids + tokens(3) for prompt, each in zip(PROMPTS, results, strict=True)]
    assert model.generate(turns, **lengths(4)) == on_the_cpu.generate(turns, **lengths(4))
    assert not model._engine.core.scheduler.pages.used


def test_a_request_joins_and_another_leaves_while_a_step_runs(model, on_the_cpu):
    options = SAMPLED | lengths(30)
    staying, leaving = (model.stream(prompt, **options, events=True) for prompt in PROMPTS[:2])
    found = [next(staying).token_id]
    next(leaving)
    leaving.close()
    assert model.generate(PROMPTS[3], **lengths(5)) == on_the_cpu.generate(PROMPTS[3], **lengths(5))
    found += [event.token_id for event in staying]
    assert found == on_the_cpu.generate(PROMPTS[0], **options).token_ids


def test_the_last_position_of_the_context_is_not_passed(gpu, exported, on_the_cpu):
    with twostroke.load(exported("llama", "tensorrt"), max_length=33) as model, traced(model) as trace:
        assert model.generate(tokens(28), **lengths(5)) == on_the_cpu.generate(tokens(28), **lengths(5))
    assert trace.count("L") == 4


def test_a_launch_that_fails_once_changes_no_token(model, on_the_cpu, monkeypatch):
    backend, calls = model._engine.core.backend, []

    def decode(size, decode=backend._decode):
        decode(size)
        calls.append(size)
        if len(calls) == 4:
            raise TwostrokeError("a launch failed")

    monkeypatch.setattr(backend, "_decode", decode)
    options = SAMPLED | lengths(12)
    assert model.generate(PROMPTS[:2], **options) == on_the_cpu.generate(PROMPTS[:2], **options)
    assert len(calls) == 12


def test_a_failure_on_the_device_reaches_the_caller(model, on_the_cpu):
    backend = model._engine.core.backend
    failing = mock.Mock(side_effect=TwostrokeError("the device failed"))
    with mock.patch.object(backend, "launch", return_value=failing), pytest.raises(TwostrokeError, match="device"):
        model.generate(PROMPTS[:2], **lengths(9))
    assert model.generate(PROMPTS[0], **lengths(4)) == on_the_cpu.generate(PROMPTS[0], **lengths(4))


def test_a_gpu_that_does_not_feed_tokens_back_is_not_used(gpu, exported, monkeypatch):
    write = staging.Staging.write
    monkeypatch.setattr(staging.Staging, "write", lambda *arguments: write(*arguments[:-1], sources=[]))
    with pytest.raises(TwostrokeError, match="decodes other tokens"):
        twostroke.load(exported("llama", "tensorrt"), max_batch=1, max_length=9)


def test_an_error_code_is_never_fed_back_as_a_token():
    token_ids, chosen, sources = np.int32([7, 7, 7]), np.int32([NOT_FINITE, 5]), np.int32([1, -1, 0])
    Kernels(host_library()).launch(FeedBack(token_ids.ctypes.data, chosen.ctypes.data, sources.ctypes.data, 3), 0)
    assert token_ids.tolist() == [5, 7, 0]
