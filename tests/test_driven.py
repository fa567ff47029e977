"""prefill, step and reorder."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import twostroke
from tests.families import family
from tests.helpers import assert_close, computed, lengths, pages_used, tokens, torch_generate, torch_logits, watching
from tests.tiny import LENGTH, tiny_model
from twostroke import RequestError
from twostroke.export import export_model


def test_rows_are_permuted_dropped_and_duplicated_without_recomputing(load):
    model = load(max_batch=4)
    rows = [tokens(3), tokens(33), tokens(16)]
    with watching(model) as batches, model.prefill(rows) as state:
        expected = computed(batches)
        for step, order in enumerate([[0, 1, 2], [2, 0, 1], [0, 0, 2, 0], [3, 1], [1, 0, 1], [2]]):
            state.reorder(order)
            assert_close(state.logits, np.stack([torch_logits(family("llama"), rows[i])[-1] for i in order]))
            new = tokens(len(order), step)
            state.step(new)
            rows = [[*rows[i], token] for i, token in zip(order, new, strict=True)]
            expected += len(order)
        assert_close(state.logits[0], torch_logits(family("llama"), rows[0])[-1])
        assert (computed(batches), state.token_ids) == (expected, rows)
    assert pages_used(model) == 0


@pytest.fixture(scope="module", params=["cpu", pytest.param("tensorrt", marks=pytest.mark.full)])
def long_model(request, tmp_path_factory):
    source = tiny_model("gpt2", n_positions=4096)
    path = export_model(source, tmp_path_factory.mktemp("long"), request.param, dtype="fp32", progress=False)
    return source, twostroke.load(path, "onnxruntime", threads=1, max_batch=4)


@pytest.mark.parametrize(("batch", "prompt", "final"), [(4, 512, 1024), (2, 4080, 4096)])
def test_eets_example_equals_a_cache_free_pass(long_model, batch, prompt, final):
    source, model = long_model
    rows = [tokens(prompt, row) for row in range(batch)]
    order = [1, 0, 2, 3][:batch]
    history = []
    with model.prefill(rows) as state:
        for step in range(final - prompt):
            state.reorder(order)
            new = tokens(batch, step)
            state.step(new)
            rows = [[*rows[i], token] for i, token in zip(order, new, strict=True)]
            history = np.stack([*(each[order] for each in history), state.logits])
    for row in range(batch):
        assert_close(history[:, row], torch_logits(source, rows[row])[prompt:])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda state: state.step([1]), "each of the 2 rows"),
        (lambda state: state.step([1, 999]), "out of range"),
        (lambda state: state.reorder([2]), "from 0 to 1"),
        (lambda state: state.reorder([0] * 4), "max_batch"),
    ],
)
def test_a_mistake_leaves_the_state_as_it_was(load, mistake, words):
    with load(max_batch=3).prefill([[4], [5, 6]]) as state:
        with pytest.raises(RequestError, match=words):
            mistake(state)
        assert_close(state.step([7, 8])[1], torch_logits(family("llama"), [5, 6, 8])[-1])


def test_limits_and_a_closed_state_are_errors_not_hangs(load):
    model = load(max_batch=1)
    with model.prefill([tokens(LENGTH)]) as state, pytest.raises(RequestError, match="its limit"):
        state.step([1])
    with pytest.raises(RequestError, match="closed"):
        state.reorder([0])
    model.prefill([[1]])  # dropped at once
    assert model.generate([1], max_new_tokens=1).token_ids


def test_rows_reserve_a_small_cache_as_they_go(exported):
    model = twostroke.load(exported("llama", "tensorrt"), "onnxruntime", cache_bytes=64 * 2048)
    with model.prefill([[4, 5], [6]]) as state:
        state.reorder([1, 0, 0])
        assert model.generate([1], max_new_tokens=2).token_ids
        for _ in range(14):
            state.step([7, 8, 9])
        with pytest.raises(RequestError, match="cache_bytes"):
            state.step([7, 8, 9])


def test_open_states_give_way_and_then_go_on(load):
    model = load(max_batch=2)
    both = threading.Barrier(2)

    def work(token):
        with model.prefill([[token, 7], [token]]) as state:
            both.wait()
            result = model.generate([token], **lengths(3))
            state.reorder([1, 0])
            return result.token_ids, state.step([8, 9])

    with ThreadPoolExecutor(2) as pool:
        for token, (generated, logits) in zip([4, 5], pool.map(work, [4, 5], timeout=60), strict=True):
            assert generated == torch_generate(family("llama"), [token], **lengths(3))
            expected = [torch_logits(family("llama"), row)[-1] for row in ([token, 8], [token, 7, 9])]
            assert_close(logits, np.stack(expected))
    assert pages_used(model) == 0
