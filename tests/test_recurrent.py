"""Recurrent state through the whole runtime: every way to decode gives torch's answer."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest

import twostroke
from tests.families import family
from tests.helpers import (
    assert_close,
    assert_state_is_the_graphs,
    computed,
    lengths,
    tokens,
    torch_generate,
    torch_logits,
    watching,
)
from tests.tiny import VOCAB, tiny_model
from twostroke import TwostrokeError, UnsupportedModelError
from twostroke.bundle.manifest import Bundle
from twostroke.export import export_model
from twostroke.exporter import recurrent
from twostroke.parity import check
from twostroke.runtime.batch import Limits
from twostroke.runtime.options import Options
from twostroke.runtime.placement import Placement
from twostroke.runtime.requests.generation import Generation
from twostroke.runtime.sequences import TokenSequence

PROMPTS = [tokens(1), tokens(7), tokens(40)]
QUICK = [("qwen3_5_text", "cpu"), ("mamba2", "cpu")]
REST = [("lfm2", "cpu"), ("jamba", "cpu"), ("qwen3_5_text", "paged"), ("qwen3_5_text", "gpu"), ("mamba2", "gpu")]


class Hybrid:
    def __init__(self, name, load):
        self.source = family(name)
        self.load = load
        self._expected = cache(lambda prompt, count: torch_generate(self.source, list(prompt), **lengths(count)))

    def assert_generates(self, model, prompts, count, **options):
        results = model.generate(prompts, **lengths(count), **options)
        assert [each.token_ids for each in results] == [self._expected(tuple(prompt), count) for prompt in prompts]
        return results


@pytest.fixture(
    scope="module", params=[*QUICK, *(pytest.param(each, marks=pytest.mark.full) for each in REST)], ids="-".join
)
def hybrid(request, exported):
    name, where = request.param

    def load(**options):
        path = exported(name, "cpu" if where == "cpu" else "tensorrt")
        if where != "gpu":
            return twostroke.load(path, "onnxruntime", threads=1, **options)
        with request.getfixturevalue("machine").plugged_in():
            return twostroke.load(path, **options)

    return Hybrid(name, load)


def test_unequal_prompts_in_one_batch_and_then_in_slots_that_others_used(hybrid):
    model = hybrid.load(prefix_reuse=False)
    hybrid.assert_generates(model, PROMPTS, 12)
    hybrid.assert_generates(model, PROMPTS[::-1], 12)


def test_forks_go_their_own_ways(hybrid):
    rows = [tokens(3), tokens(33)]
    with hybrid.load(max_batch=4).prefill(rows) as state:
        for step, order in enumerate([[1, 0, 1], [0, 0, 2, 0], [3, 1]]):
            state.reorder(order)
            new = tokens(len(order), step)
            state.step(new)
            rows = [[*rows[parent], token] for parent, token in zip(order, new, strict=True)]
            assert_close(state.logits, np.stack([torch_logits(hybrid.source, row)[-1] for row in rows]))


def test_beams(hybrid):
    options = {"num_beams": 3, **lengths(8)}
    assert hybrid.load().generate(tokens(7), **options).token_ids == torch_generate(hybrid.source, tokens(7), **options)


@pytest.mark.parametrize("prefix_reuse", [True, False])
def test_a_sequence_that_is_set_aside_goes_on_as_it_would_have(hybrid, prefix_reuse):
    model = hybrid.load(max_batch=1, prefix_reuse=prefix_reuse)
    with model.prefill([tokens(30)]) as state:
        hybrid.assert_generates(model, PROMPTS[1:2], 12)  # it takes the only place
        with watching(model) as batches:
            state.step([9])
        assert_close(state.logits[0], torch_logits(hybrid.source, [*tokens(30), 9])[-1])
    assert computed(batches) == (1 if prefix_reuse else 31)


@pytest.mark.parametrize(
    ("kept", "reused"), [(109, 109), (104, 100), (97, 83), (40, 0)], ids=["reply", "prompt", "most", "little"]
)
def test_a_second_turn_starts_from_the_latest_snapshot_that_it_repeats(hybrid, kept, reused):
    model = hybrid.load()
    (first,) = hybrid.assert_generates(model, [tokens(100)], 10)
    history = tokens(100) + first.token_ids
    (second,) = hybrid.assert_generates(model, [[*history[:kept], 1, *tokens(9)]], 5)
    assert second.usage.cached_tokens == reused


def test_prompts_with_one_long_start_compute_it_twice_in_all(hybrid):
    model = hybrid.load()
    prompts = [[*tokens(100), 3 + row, *tokens(30, row)] for row in range(4)]
    results = hybrid.assert_generates(model, prompts, 3)
    assert [each.usage.cached_tokens for each in results] == [0, 0, 100, 100]


@pytest.mark.parametrize("guesser", ["lookup", "draft"])
def test_guesses_change_nothing_and_a_wrong_one_costs_no_step(hybrid, guesser):
    model = hybrid.load()
    few = {"suppress_tokens": list(range(6, VOCAB)), "eos_token_id": None, "max_new_tokens": 30}
    few["no_repeat_ngram_size"] = 5  # or a model that repeats one token would make every lookup right
    guessing = {"prompt_lookup_num_tokens": 4} if guesser == "lookup" else {"draft_model": hybrid.load()}
    prompt = [3, 4, 5, 3, 3, 4, 4, 5, 5, 4, 3, 5]
    with watching(model) as batches:
        found = model.generate(prompt, **guessing, **few)
    assert found.token_ids == torch_generate(hybrid.source, prompt, **few)
    assert computed(batches) > len(prompt) + 30  # so some were wrong
    assert len(batches) <= 30


def test_a_request_that_fails_among_its_guesses_leaves_no_wrong_snapshot(exported):
    class Guesser:
        def guess(self, questions):
            return [[4] for _ in questions]

    class Failing:
        stopped = False
        pushed = 0

        def push(self, token, last):
            self.pushed += 1
            if self.pushed == 2:
                raise ValueError("a fault")
            return ""

    model = twostroke.load(exported("mamba2"), threads=1)
    only_5 = Options(suppress_tokens=[token for token in range(VOCAB) if token != 5], stop="never")
    with pytest.raises(ValueError, match="a fault"):
        model._engine.run([Generation(TokenSequence.of_prompt(tokens(9), b""), 9, only_5, Failing(), Guesser())])
    assert max(len(seen) // 4 for _, seen in model._engine.core.scheduler.cache.slots._snapshots) == 9


def test_a_failed_step_changes_no_state(hybrid, monkeypatch):
    model = hybrid.load()
    backend = model._engine.core.backend
    failures = iter([True])

    def run(batch, choices=(), run=backend.run):
        outputs = run(batch, choices)
        if batch.cached_lengths.min() > 3 and len(batch.cached_lengths) > 1 and next(failures, False):
            raise MemoryError
        return outputs

    monkeypatch.setattr(backend, "run", run)
    hybrid.assert_generates(model, PROMPTS, 12, logprobs=True)
    assert next(failures, None) is None


@pytest.mark.parametrize(("both_graphs", "least"), [(False, 2), (True, 4)], ids=["in place", "copied to rows"])
def test_cache_bytes_bounds_the_states_too(exported, both_graphs, least):
    bundle = Bundle.open(exported("mamba2"))
    state_bytes = sum(tensor.entry_bytes for tensor in bundle.manifest.state)
    with pytest.raises(TwostrokeError, match=r"states.*Raise cache_bytes"):
        Placement(bundle).open(Limits(8, 64, least * state_bytes - 1), 1, both_graphs)
    with closing(Placement(bundle).open(Limits(8, 64, least * state_bytes), 1, both_graphs)) as backend:
        assert (backend.capacity.slots, backend.capacity.seats(8)) == (2, 1)


def test_fewer_than_max_batch_run_at_once_if_their_states_do_not_fit(exported):
    path = exported("mamba2")
    state_bytes = sum(tensor.entry_bytes for tensor in Bundle.open(path).manifest.state)
    model = twostroke.load(path, threads=1, cache_bytes=4 * state_bytes)
    with watching(model) as batches:
        Hybrid("mamba2", None).assert_generates(model, PROMPTS, 12)
    assert max(len(batch.cached_lengths) for batch in batches) == 2
    with pytest.raises(TwostrokeError, match=r"needs 3 sequences.*states of 2\. Ask for less, or raise cache_bytes"):
        model.generate(tokens(3), num_beams=3)


def test_one_caller_at_a_time_touches_few_slots(exported):
    model = twostroke.load(exported("mamba2"), threads=1, max_batch=32)
    with watching(model) as batches:
        for seed in range(20):
            model.generate(tokens(9, seed), **lengths(2))
    assert max(batch.write_slots.max() for batch in batches) < 11


def test_a_recurrent_draft_reads_no_prompt_twice_among_many_askers(exported):
    model = twostroke.load(exported("qwen3_5_text"), threads=1)
    draft = twostroke.load(exported("mamba2"), threads=1)
    few = {"suppress_tokens": list(range(5, VOCAB)), "eos_token_id": None, "max_new_tokens": 30}
    with watching(draft) as batches:
        model.generate([tokens(100, seed) for seed in range(8)], draft_model=draft, **few)
    assert sum((batch.cached_lengths == 0).sum() for batch in batches) == 8


@pytest.mark.full
@pytest.mark.parametrize(("target", "dtype"), [("cpu", "fp32"), ("cuda", "bf16"), ("tensorrt", "fp32")])
def test_queries_and_keys_so_small_that_the_norms_epsilon_matters(tmp_path, target, dtype):
    source = tiny_model("qwen3_5_text")
    layer = source.model.layers[0].linear_attn
    layer.conv1d.weight.data[: 2 * layer.key_dim] *= 1e-4
    path = export_model(source, tmp_path / "bundle", target, dtype=dtype, progress=False)
    assert check(path, backend="onnxruntime", device="cpu").passed


@pytest.mark.parametrize("target", ["cpu", pytest.param("tensorrt", marks=pytest.mark.full)])
def test_the_manifest_lists_the_state(exported, target):
    assert_state_is_the_graphs(exported("qwen3_5_text", target))


@pytest.mark.full
@pytest.mark.parametrize("name", ["mamba2", "qwen3_5_text"])
def test_export_refuses_a_scan_that_is_not_torchs(tmp_path, monkeypatch, name):
    scan = recurrent.OpaqueMixers.scan
    monkeypatch.setattr(
        recurrent.OpaqueMixers, "scan", lambda self, call: scan(self, call._replace(decay=1.1 * call.decay))
    )
    with pytest.raises(UnsupportedModelError, match="do not give torch's answers"):
        export_model(family(name), tmp_path / "bundle", "cpu", progress=False)


def test_a_layer_that_mixes_tokens_in_another_way_is_refused(tmp_path, monkeypatch):
    monkeypatch.delitem(recurrent._LAYERS, "causal_conv1d_forward")
    with pytest.raises(UnsupportedModelError, match=r"mixes tokens.*layers\.0\.conv"):
        export_model(tiny_model("lfm2"), tmp_path / "bundle", "cpu", progress=False)
