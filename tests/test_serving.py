"""Continuous batching and prefix reuse."""

import asyncio
import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import twostroke
from tests.families import family
from tests.helpers import computed, lengths, pages_used, paused, python, tokens, torch_generate, watching
from twostroke import RequestError

TOKEN_BYTES = 2 * 2 * 2 * 64 * 4  # of the tiny llama's cache


def test_threads_are_batched_together_and_each_gets_its_own_answer(load):
    model = load()
    start = threading.Barrier(4)
    calls = [
        (tokens(9), {}),
        (tokens(30), {"do_sample": True, "seed": 4}),
        (tokens(2), {"num_beams": 2}),
        (tokens(5), {"repetition_penalty": 2.0}),
    ]

    def generate(call):
        prompt, options = call
        start.wait()
        return model.generate(prompt, **options, **lengths(40))

    with watching(model) as batches, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(generate, calls))
    assert max(len(batch.cached_lengths) for batch in batches) > 2
    alone = load(prefix_reuse=False)
    for result, (prompt, options) in zip(together, calls, strict=True):
        assert result.token_ids == alone.generate(prompt, **options, **lengths(40)).token_ids


def test_a_request_joins_a_running_one_and_leaves_before_it(load):
    model = load()
    expected = model.generate("the fox", **lengths(50)).text
    with watching(model) as batches, ThreadPoolExecutor(1) as pool:
        with paused(model, arrivals=1) as pause:
            long = pool.submit(model.generate, "the fox", logits_processors=[pause], **lengths(50))
        model.generate(tokens(20), **lengths(3))
        assert long.result().text == expected
    assert [batch.query_lengths.tolist() for batch in batches[1:5]] == [[20, 1], [1, 1], [1, 1], [1]]


def test_async_streams_run_together_and_a_cancelled_one_frees_its_pages(load):
    model = load()
    texts = ["the fox", "a dog", "then"]

    async def read(text, pieces):
        async for piece in model.astream(text, **lengths(20 if text in texts else 140)):
            pieces.append(piece)
        return "".join(pieces)

    async def main():
        seen = []
        doomed = asyncio.create_task(read("cancelled", seen))
        while not seen:
            await asyncio.sleep(0)
        doomed.cancel()
        return await asyncio.gather(*(read(text, []) for text in texts))

    assert asyncio.run(main()) == [each.text for each in model.generate(texts, **lengths(20))]
    assert pages_used(model) == 0


def test_a_dropped_stream_is_cancelled(load):
    model = load()
    dropped = threading.Event()

    def hold(token_ids, logits):
        assert len(token_ids) < 5 or dropped.wait(60)
        return logits

    with watching(model) as batches:
        stream = model.stream([4, 5, 6], events=True, logits_processors=[hold], **lengths(100))
        next(stream)
        del stream
        dropped.set()
        assert pages_used(model) == 0
    assert len(batches) <= 3 + 1


def test_a_full_cache_makes_requests_wait(load):
    model = load(max_length=32, cache_bytes=80 * TOKEN_BYTES)
    prompts = [tokens(20, seed) for seed in range(5)]
    with watching(model) as batches:
        results = model.generate(prompts, **lengths(8))
    assert max(len(batch.cached_lengths) for batch in batches) == 2
    assert [each.token_ids for each in results] == [torch_generate(family("llama"), p, **lengths(8)) for p in prompts]
    with pytest.raises(RequestError, match="cache_bytes"):
        model.generate(prompts[0], num_beams=5, **lengths(8))


@pytest.mark.parametrize("fault", [lambda _, __: 1 / 0, lambda _, logits: logits[:3], "call the model"])
def test_one_failed_request_does_not_harm_the_others(load, fault):
    model = load()
    expected = model.generate("the fox", **lengths(30)).text
    stream = model.stream("the fox", **lengths(30))
    first = next(stream)
    with pytest.raises((ZeroDivisionError, RequestError)):
        model.generate([5], logits_processors=[fault if callable(fault) else lambda *_: model.generate([1])])
    assert first + "".join(stream) == expected


@pytest.mark.parametrize("max_batch", [1, 4])
def test_a_next_turn_or_a_shared_prefix_computes_only_the_new_tokens(load, max_batch):
    model = load(max_batch=max_batch)
    system = tokens(75)
    history = system + tokens(6)
    history += model.generate(history, **lengths(9)).token_ids
    for prompt, new in (history + tokens(4), 5), (system + tokens(7, 1), 7), (system, 1):
        with watching(model) as batches:
            result = model.generate(prompt, **lengths(9))
        assert computed(batches) == new + 8
        assert result.token_ids == torch_generate(family("llama"), prompt, **lengths(9))


def test_prompts_that_arrive_together_share_their_prefix_unless_reuse_is_off(load):
    prompts = [[*tokens(100), first] for first in (3, 4, 5)]
    answers = []
    for reuse, expected in (True, 103), (False, 303):
        model = load(prefix_reuse=reuse)
        with watching(model) as batches:
            answers.append(model.generate(prompts, max_new_tokens=1))
        assert computed(batches) == expected
    assert answers[0] == answers[1]


@pytest.mark.parametrize("target", ["cpu", pytest.param("tensorrt", marks=pytest.mark.full)])
def test_memory_is_flat_over_2000_requests(exported, target):
    """In a process of its own, whose memory no other test's threads or freed arrays move."""
    code = """
import gc, tracemalloc, numpy as np, twostroke

model = twostroke.load(sys.argv[1], "onnxruntime", threads=1, max_length=48)
random = np.random.default_rng(0)
tracemalloc.start()
for requests in 400, 1600:
    for _ in range(requests // 20):
        prompts = [random.integers(3, 6, random.integers(1, 40)).tolist() for _ in range(18)]
        model.generate(prompts, max_new_tokens=3)
        model.generate(prompts[0], num_beams=2, max_new_tokens=3)
        next(model.stream(prompts[1], max_new_tokens=8, min_new_tokens=8), None)
    gc.collect()
    _, pages, of_files, *_ = map(int, open("/proc/self/statm").read().split())
    print(tracemalloc.get_traced_memory()[0], (pages - of_files) * 4096)  # libraries' pages come and go
"""
    traced, resident, traced_later, resident_later = map(int, python(code, exported("llama", target)).stdout.split())
    assert traced_later - traced < 100_000
    assert resident_later - resident < 10e6


def test_a_long_prompt_beside_many_decoding_rows(load):
    model = load(max_batch=24)
    prompts = [*(tokens(20, seed) for seed in range(20)), tokens(150), tokens(140)]
    together = model.generate(prompts, **lengths(4))
    for index in (0, 19, 20, 21):
        assert together[index].token_ids == torch_generate(family("llama"), prompts[index], **lengths(4))


def test_cache_bytes_is_a_ceiling_on_the_cpu_and_no_step_moves_the_cache(exported):
    model = twostroke.load(exported(), cache_bytes=48 * TOKEN_BYTES)  # far less than its 160 tokens
    tensors = list(model._engine.core.backend.cache.tensors)
    assert sum(each.nbytes for each in tensors) == 48 * TOKEN_BYTES
    results = model.generate([tokens(40), tokens(5), tokens(6)], eos_token_id=None)
    assert [len(each.token_ids) for each in results] == [9, 20, 20]
    assert len(model.generate(tokens(20), num_beams=2, eos_token_id=None).token_ids) == 13
    assert all(map(operator.is_, tensors, model._engine.core.backend.cache.tensors))
