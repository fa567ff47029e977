"""A layer with a sliding window holds only the pages that it can still need."""

import numpy as np
import pytest

import twostroke
from tests.helpers import assert_close, lengths, tokens, torch_generate, torch_logits, watching
from tests.tiny import tiny_model
from twostroke.bundle.manifest import StateTensor
from twostroke.export import export_model
from twostroke.runtime.batch import Limits
from twostroke.runtime.capacity import Budget, plan_capacity
from twostroke.runtime.scheduler import Scheduler
from twostroke.runtime.sequences import Group, TokenSequence

LENGTH = 2048


@pytest.fixture(scope="module")
def source():
    return tiny_model("gemma2", max_position_embeddings=LENGTH, sliding_window=40)


@pytest.fixture(
    scope="module", params=["cpu", *(pytest.param(each, marks=pytest.mark.full) for each in ("paged", "gpu"))]
)
def load(request, source, tmp_path_factory):
    target = "cpu" if request.param == "cpu" else "tensorrt"
    path = export_model(source, tmp_path_factory.mktemp("windows"), target, dtype="fp32", progress=False)

    def get(**options):
        if request.param != "gpu":
            return twostroke.load(path, "onnxruntime", threads=1, max_batch=2, **options)
        with request.getfixturevalue("machine").plugged_in():
            return twostroke.load(path, max_batch=2, **options)

    return get


def test_a_sequence_longer_than_the_windows_pool(load, source):
    model = load()
    pool = model._engine.core.backend.capacity.window_pages
    assert pool * 16 < 1500
    with watching(model) as batches:
        assert_close(model.forward(tokens(2000)), torch_logits(source, tokens(2000)))
    assert max(batch.window_page_table.max() for batch in batches) < pool


def test_a_paused_sequence_keeps_its_window_while_another_goes_round_the_pool(load, source):
    model = load()
    with model.prefill([tokens(100)]) as state:
        model.forward(tokens(2000))
        state.reorder([0, 0])
        state.step([5, 6])
        assert_close(state.logits, np.stack([torch_logits(source, [*tokens(100), new])[-1] for new in (5, 6)]))


@pytest.mark.parametrize(("kept", "reused"), [(1990, 1990), (100, 0)], ids=["window kept", "window gone"])
def test_a_prefix_is_reused_only_if_its_window_is_still_there(load, source, kept, reused):
    model = load()
    model.generate(tokens(2000), **lengths(1))
    prompt = [*tokens(2000)[:kept], 1, 7]
    result = model.generate(prompt, **lengths(20))
    assert result.token_ids == torch_generate(source, prompt, **lengths(20))
    assert result.usage.cached_tokens == reused


def test_one_long_sequence_touches_no_more_of_the_pool_for_a_large_max_batch():
    state = [StateTensor("", "", 0, "paged", "fp16", (1, 8), 1024)]
    limits = Limits(32, 131_072)
    scheduler = Scheduler(plan_capacity(state, lambda tensor: tensor.entry_bytes, limits, 16, None), limits, False)
    sequence = TokenSequence.of_prompt([1] * 32_000, b"")
    group = Group([sequence], 32_000)
    scheduler.add(group)
    while group.has_work:
        scheduler.commit(group, scheduler.schedule(lambda pages: pages).chunks[group])
    assert 16 * sequence.window_pages.max() < 1024 + 512 + 4096 + 4 * 16


@pytest.mark.parametrize(("whole_pages", "pages"), [(100, 100), (2000, 6 * 2000 - 5 * 2 * 576)])
def test_what_windows_spare_goes_to_the_other_layers(whole_pages, pages):
    """Five layers in six have a window of 1,024, as in Gemma 3."""
    state = [StateTensor("", "", layer, "paged", "fp16", (1, 8), 1024 if layer else None) for layer in range(6)]
    budget = Budget(whole_pages * 16 * 6 * 16, "")
    capacity = plan_capacity(state, lambda tensor: tensor.entry_bytes, Limits(8, 131_072), 16, budget)
    assert capacity.pages == pages
    assert sum(16 * tensor.entry_bytes * capacity.rows_of(tensor) for tensor in state) == budget.size
