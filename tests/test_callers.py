"""Many callers at once, and callers that fail, are interrupted, close the model or fork."""

import asyncio
import contextvars
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import twostroke
from tests.families import family
from tests.helpers import lengths, pages_used, paused, python, tokens, torch_generate, watching
from tests.test_released_formats import FORMAT_1
from tests.test_serving import TOKEN_BYTES
from twostroke import RequestError, TwostrokeError
from twostroke.text.codec import Codec


@pytest.fixture
def model(exported):
    with twostroke.load(exported(), threads=1) as model:
        yield model


def test_async_streams_take_no_thread_each_and_tokenize_outside_the_loop(model):
    threads = set()
    tokenizing = set()

    def encode(*arguments, encode=Codec.encode, **options):
        tokenizing.add(threading.current_thread())
        return encode(*arguments, **options)

    async def read(index):
        chat = [{"role": "user", "content": "the fox"}]
        stream = model.astream_chat(chat, **lengths(3)) if index % 2 else model.astream("the fox", **lengths(3))
        pieces = [piece async for piece in stream]
        threads.update(threading.enumerate())
        return "".join(pieces)

    async def main():
        return await asyncio.gather(*map(read, range(300)))

    before = set(threading.enumerate())
    with mock.patch.object(Codec, "encode", encode):
        texts = asyncio.run(main())
    assert set(texts[::2]) == {model.generate("the fox", **lengths(3)).text}
    assert len(threads - before) <= 32  # asyncio's own pool, at its largest
    assert threading.current_thread() not in tokenizing


def test_events_hold_all_that_the_result_does(model):
    options = {"top_logprobs": 2, **lengths(9)}
    result = model.generate(tokens(30), **options)
    events = list(model.stream(tokens(30), events=True, **options))
    assert [each.token_id for each in events] == result.token_ids
    assert "".join(each.text for each in events) == result.text
    assert [each.logprob for each in events] == pytest.approx(result.logprobs, abs=1e-4)
    assert [list(each.top_logprobs) for each in events] == list(map(list, result.top_logprobs))
    assert [each.finish_reason for each in events] == [None] * 8 + ["length"]
    assert vars(result.usage) == {
        "prompt_tokens": 30,
        "completion_tokens": 9,
        "cached_tokens": 0,
        "reasoning_tokens": 0,
    }
    assert events[-1].usage.cached_tokens == 29


def test_prefixes_are_reused_only_under_the_same_salt(model):
    reused = [model.generate(tokens(30), cache_salt=salt).usage.cached_tokens for salt in ("a", "b", "", "a")]
    assert reused == [0, 0, 0, 29]


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "seed": 1}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}]
)
def test_a_request_that_was_set_aside_gives_the_same_tokens(exported, reuse, options):
    path = exported("llama", "tensorrt")
    prompts = [tokens(9, seed) for seed in range(4)]
    roomy = twostroke.load(path, "onnxruntime", threads=1)
    tight = twostroke.load(path, "onnxruntime", threads=1, cache_bytes=8 * 16 * TOKEN_BYTES, prefix_reuse=reuse)
    scheduler = tight._engine.core.scheduler
    with mock.patch.object(scheduler, "set_aside", wraps=scheduler.set_aside) as set_aside:
        found = tight.generate(prompts, **lengths(40), **options)
    assert set_aside.called
    expected = roomy.generate(prompts, **lengths(40), **options)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]


def short_of_memory(model):
    """A step that holds over 50 tokens of one sequence fails."""
    backend = model._engine.core.backend

    def run(batch, choices, run=backend.run):
        if batch.query_lengths.max() > 50:
            raise MemoryError
        return run(batch, choices)

    return mock.patch.object(backend, "run", run)


def test_one_requests_failed_allocation_fails_it_alone(model):
    with short_of_memory(model), ThreadPoolExecutor(1) as pool:
        with paused(model, arrivals=1) as pause:
            other = pool.submit(model.generate, tokens(5), logits_processors=[pause], **lengths(9))
        with pytest.raises(TwostrokeError, match="no memory left"):
            model.generate(tokens(99))
        assert other.result().token_ids == torch_generate(family("llama"), tokens(5), **lengths(9))
    assert pages_used(model) == 0


def test_drafts_run_in_one_batch(model, exported):
    draft = twostroke.load(exported(), threads=1)
    with watching(draft) as batches:
        model.generate([tokens(5, seed) for seed in range(4)], draft_model=draft, **lengths(11))
    assert [len(batch.cached_lengths) for batch in batches] == [4] * 8


def test_one_requests_failure_in_a_draft_fails_it_alone(model, exported):
    draft = twostroke.load(exported(), threads=1)
    with short_of_memory(draft), ThreadPoolExecutor(1) as pool:
        with paused(model, arrivals=1) as pause:
            other = pool.submit(model.generate, tokens(5), draft_model=draft, logits_processors=[pause], **lengths(30))
        with pytest.raises(TwostrokeError, match="no memory left"):
            model.generate(tokens(60), draft_model=draft)
        assert other.result().token_ids == torch_generate(family("llama"), tokens(5), **lengths(30))


def test_a_draft_reads_a_long_prompt_over_several_steps(model, exported, monkeypatch):
    monkeypatch.setattr("twostroke.runtime.draft._CATCH_UP", 40)
    draft = twostroke.load(exported(), threads=1)
    with watching(draft) as drafted, watching(model) as batches:
        result = model.generate(tokens(100), draft_model=draft, **lengths(13))
    assert [len(batch.token_ids) for batch in drafted[:3]] == [40, 40, 23]
    assert [len(batch.token_ids) for batch in batches] == [100, 1, 1, 5, 5]
    assert result.token_ids == torch_generate(family("llama"), tokens(100), **lengths(13))


def test_a_processor_sees_its_callers_context(model):
    wanted = contextvars.ContextVar("wanted")
    wanted.set(9)

    def force(_, logits):
        logits[wanted.get()] = 1e9
        return logits

    assert model.generate([1], logits_processors=[force], max_new_tokens=2).token_ids == [9, 9]


def test_models_that_call_each_other_get_an_error(model, exported):
    other = twostroke.load(exported(), threads=1)

    def call_back(_, logits):
        return logits + model.forward([1])[0]

    def call_other(_, logits):
        other.generate([1], logits_processors=[call_back])
        return logits

    with pytest.raises(RequestError, match="cannot call the model that runs it"):
        model.generate([1], logits_processors=[call_other])


def test_closing_ends_live_streams_and_states(model):
    def close(_, logits):
        model.close()
        return logits

    state = model.prefill([[1]])
    stream = model.stream([1], events=True, logits_processors=[close])
    for call in lambda: list(stream), lambda: state.step([2]), lambda: model.generate([1]):
        with pytest.raises(TwostrokeError, match="closed"):
            call()


def test_a_dropped_models_thread_ends_and_a_live_stream_keeps_it(exported):
    model = twostroke.load(exported(), threads=1)
    worker = model._engine._worker
    stream = model.stream([1], events=True, **lengths(3))
    del model
    gc.collect()
    assert len(list(stream)) == 3
    del stream
    worker.join(60)
    assert not worker.is_alive()


INTERRUPTS = """
import random, signal, twostroke
model, lengths = twostroke.load(sys.argv[1], "onnxruntime", threads=1), {"max_new_tokens": 4, "min_new_tokens": 4}
expected = model.generate([5, 6, 7], **lengths)

def drive():
    with model.prefill([[5], [6, 7]]) as state:
        state.reorder([1, 1, 0])
        state.step([1, 2, 3])

calls = [
    lambda: model.generate([[5, 6], [7]], **lengths),
    lambda: model.generate([5], num_beams=2, **lengths),
    lambda: list(model.stream("the", **lengths)),
    drive,
]
random.seed(0)
sys.unraisablehook = lambda _: None  # an interrupt that lands in a finalizer is lost, so the timer repeats
signal.signal(signal.SIGALRM, lambda *_: armed and signal.default_int_handler(0, None))
for index in range(int(sys.argv[2])):
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5.5, -2.3), 0.5)
        while True:
            calls[index % 4]()
    except KeyboardInterrupt:
        armed = False
    assert model.generate([5, 6, 7], **lengths) == expected
    assert not model._engine.core.scheduler.pages.used, index
signal.setitimer(signal.ITIMER_REAL, 0)
"""


@pytest.mark.parametrize("count", [400, pytest.param(2500, marks=pytest.mark.full)])
def test_after_ctrl_c_at_any_moment_the_model_works_and_no_page_has_leaked(exported, count):
    run = python(INTERRUPTS, exported(), count, timeout=600)
    assert run.returncode == 0, run.stderr


def test_close_works_from_a_signal_handler(exported):
    code = """
import signal, twostroke
model = twostroke.load(sys.argv[1])
signal.signal(signal.SIGALRM, lambda *_: model.close())
signal.setitimer(signal.ITIMER_REAL, 0.05)
while True:
    model.generate([1])
"""
    assert "the model is closed" in python(code, exported(), timeout=120).stderr


def test_a_forked_child_gets_a_clear_error_and_can_load_its_own(exported):
    code = """
import os, twostroke
model = twostroke.load(sys.argv[1], threads=2)
expected = model.generate([1])
if os.fork() == 0:
    try:
        model.generate([1])
    except twostroke.TwostrokeError as error:
        print(error)
    model.close()
    del model
    sys.exit(twostroke.load(sys.argv[1], threads=2).generate([1]) != expected)
sys.exit(os.wait()[1] or model.generate([1]) != expected)
"""
    run = python(code, exported(), timeout=120)
    assert run.returncode == 0, run.stderr
    assert "before a fork" in run.stdout, run.stderr


def test_python_exits_cleanly_in_the_middle_of_a_stream(exported):
    code = """
import atexit
atexit.register(lambda: model.generate([1]))
import twostroke
model = twostroke.load(sys.argv[1])
stream = model.stream([1], max_new_tokens=150)
next(stream)
"""
    run = python(code, exported(), timeout=120)
    assert (run.returncode, run.stderr) == (0, "")


def test_an_encoder_works_in_a_forked_child_and_lets_it_exit():
    code = """
import os, signal, twostroke
encoder = twostroke.load(sys.argv[1], threads=2)
expected = encoder.encode("the fox").embeddings
if os.fork() == 0:
    signal.alarm(60)
    assert (encoder.encode("the fox").embeddings == expected).all()
    encoder.close()
    sys.exit()
sys.exit(os.wait()[1] != 0)
"""
    run = python(code, FORMAT_1 / "encoder", timeout=120)
    assert run.returncode == 0, run.stderr
