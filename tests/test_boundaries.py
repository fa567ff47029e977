"""The self-check reaches past every boundary that a backend has: each test plants a fault that shows only there."""

from dataclasses import replace

import pytest

import twostroke
from tests.tiny import tiny_model
from twostroke.checker.plan import plan_steps
from twostroke.export import export_model
from twostroke.exporter.cases import choose_cases
from twostroke.parity import check
from twostroke.runtime.backends.onnxruntime.backend import OnnxRuntimeBackend
from twostroke.runtime.backends.onnxruntime.memory import HostMemory
from twostroke.runtime.backends.tensorrt import pool
from twostroke.runtime.batch import Limits

SPAN = 256  # keys: several of the spans that the CPU kernel merges
STEP = Limits(1, 1).step_tokens
LONG = {"max_position_embeddings": 2048, "num_hidden_layers": 1}
FAULTS = {  # which sequences of a batch are struck
    "decoding over three spans": lambda batch: batch.is_decode & (batch.cached_lengths >= 2 * SPAN),
    "decoding over spans in a batch": lambda batch: (
        (batch.is_decode and len(batch.token_ids) > 1) & (batch.cached_lengths >= SPAN)
    ),
    "decoding onto a new page": lambda batch: (
        batch.is_decode & (batch.cached_lengths > STEP) & (batch.cached_lengths % 16 == 0)
    ),
    "a full chunk": lambda batch: batch.query_lengths == STEP,
    "the chunk after it": lambda batch: (batch.query_lengths > 1) & (batch.cached_lengths >= STEP),
}


@pytest.fixture(scope="module")
def long_bundle(tmp_path_factory):
    return export_model(tiny_model("llama", **LONG), tmp_path_factory.mktemp("long") / "bundle", "cpu", progress=False)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_past_a_boundary_fails(long_bundle, monkeypatch, fault):
    def faulty(backend, batch, forward=OnnxRuntimeBackend._forward):
        struck = FAULTS[fault](batch).repeat(batch.query_lengths)
        return forward(backend, replace(batch, position_ids=batch.position_ids + struck))

    monkeypatch.setattr(OnnxRuntimeBackend, "_forward", faulty)
    report = check(long_bundle)
    assert not report.passed
    assert report.worst.output.startswith("sequence 4,")


def test_a_cache_that_loses_tokens_as_it_grows_for_a_long_prompt_fails(long_bundle, monkeypatch):
    def lossy(memory, destination, row, source, source_row, tokens, copy=HostMemory.copy):
        grows = destination is not source and destination.shape[2] > STEP
        copy(memory, destination, row, source, source_row, tokens // 2 if grows else tokens)

    monkeypatch.setattr(HostMemory, "copy", lossy)
    assert not check(long_bundle).passed


@pytest.mark.parametrize("max_batch", [1, 2, 5])
@pytest.mark.parametrize("served", [1, 7, 200, 300, 512, 513, 10**6])
@pytest.mark.parametrize("length", [8, 160, 512, 514, 4096])
def test_every_plan_fits_a_step_and_decodes_past_each_boundary_within_reach(length, served, max_batch):
    cases = choose_cases(100, length, (), None)
    reach = min(length, served)
    steps = plan_steps(cases, Limits(max_batch, reach))
    sizes = [[span.stop - span.start for span in step] for step in steps]
    assert all(0 < len(step) <= max_batch and sum(size for size in step if size > 1) <= STEP for step in sizes)
    for index in range(len(cases)):
        spans = [span for step in steps for span in step if span.case == index]
        assert [span.start for span in spans] == [0, *(span.stop for span in spans[:-1])]
        assert spans[-1].stop <= reach

    last = spans[-1]  # of the long case
    for boundary in 128, SPAN, STEP:
        if reach > boundary:
            assert last.start >= boundary
            assert last.stop == last.start + 1
            assert last.start in cases[-1].logit_indices
    assert (max(map(max, sizes)) == STEP) == (reach > STEP)


@pytest.mark.full
def test_engines_whose_pool_loses_its_pages_as_it_grows_are_not_used(gpu, tmp_path, monkeypatch):
    def forgetful(self, pages, grow=pool.Pool.grow):
        with monkeypatch.context() as patch:
            patch.setattr(self._device, "copy", lambda *_: None)
            grow(self, pages)

    bundle = export_model(tiny_model("llama", **LONG), tmp_path / "bundle", "tensorrt", progress=False)
    with monkeypatch.context() as patch:
        patch.setattr(pool.Pool, "grow", forgetful)
        with pytest.raises(twostroke.TwostrokeError, match="does not give torch's answers"):
            twostroke.load(bundle)
    twostroke.load(bundle).close()
