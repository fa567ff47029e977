"""Models with recurrent layers, sinks and other experts than SwiGLU's, as real engines and over the stand-in GPU."""

import math
import re

import pytest

import twostroke
from tests.families import family
from tests.gpu.test_engines import builds_in
from tests.gpu.test_profiles import log  # noqa: F401 (a fixture)
from tests.helpers import assert_close, lengths, tokens, torch_logits
from tests.tiny import WINDOW, tiny_model
from twostroke.export import export_model
from twostroke.parity import check
from twostroke.runtime.backends.tensorrt import pool, spec

CONV = "TwostrokeCausalConv"
SCAN = "TwostrokeGatedDelta"
ATTENTION = "TwostrokeAttention"
EXPERTS = "TwostrokeExperts"
LIMITS = {"max_batch": 4, "max_length": 96}
POOL = 2**15  # pages or slots: so many that any one state tensor outweighs all the activations


def assert_runs_on_plugins(gpu, messages, monkeypatch, path, source, kinds):
    """Returns the capacity that it ran with."""
    monkeypatch.setattr(spec.EngineSpec, "max_pages", lambda *_: POOL)
    monkeypatch.setattr(spec.EngineSpec, "max_slots", lambda *_: POOL)
    builds = builds_in(gpu, twostroke.build(path, **LIMITS)).values()
    scratches = re.findall(r"Total Activation Memory: (\d+)", "\n".join(messages))
    assert len(builds) == 2
    for build, scratch in zip(builds, scratches, strict=True):
        ours = [node.op_type for node in build.graph.graph.node if node.domain == "twostroke"]
        assert set(ours) == kinds
        assert build.plugin_layers == len(ours)
        (profile,) = build.profiles
        state_bytes = [4 * math.prod(shapes[2]) for name, shapes in profile.items() if name.startswith("past_")]
        assert int(scratch) < min(state_bytes) / 2, "the engine has room to copy a state tensor"

    monkeypatch.setattr(pool, "_FIRST_PAGES", 2)  # every pool grows under live sequences
    monkeypatch.setattr(pool, "_FIRST_SLOTS", 2)
    prompts = [tokens(5), tokens(2 * WINDOW + 5), tokens(1)]  # three rows, so that a CUDA graph has a filler
    replays = gpu.driver.replays
    with twostroke.load(path, **LIMITS) as model:
        results = model.generate(prompts, **lengths(8))
        assert_close(model.forward(tokens(40)), torch_logits(source, tokens(40)))
        capacity = model._engine.core.backend.capacity
    assert gpu.driver.replays > replays
    for prompt, result in zip(prompts, results, strict=True):
        logits = torch_logits(source, [*prompt, *result.token_ids[:-1]])
        assert list(result.token_ids) == logits[-8:].argmax(-1).tolist()
    return capacity


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("qwen3_5_text", {CONV, SCAN, ATTENTION}),
        pytest.param("mamba2", {CONV, SCAN}, marks=pytest.mark.full),
        pytest.param("jamba", {CONV, SCAN, ATTENTION, EXPERTS}, marks=pytest.mark.full),
        pytest.param("lfm2", {CONV, ATTENTION}, marks=pytest.mark.full),
    ],
    ids=["qwen3_5_text", "mamba2", "jamba", "lfm2"],
)
def test_a_hybrid_gives_torchs_tokens_and_copies_no_state(gpu, log, monkeypatch, exported, name, kinds):  # noqa: F811
    assert_runs_on_plugins(gpu, log, monkeypatch, exported(name, "tensorrt"), family(name), kinds)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "kinds", "window"),
    [
        ("gpt_oss", {"TwostrokeSinkAttention", EXPERTS}, WINDOW),
        ("nemotron_h", {CONV, SCAN, ATTENTION, EXPERTS}, 0),
    ],
    ids=["gpt_oss", "nemotron_h"],
)
def test_so_does_a_model_with_other_experts(gpu, log, monkeypatch, tmp_path, name, kinds, window):  # noqa: F811
    source = tiny_model(name)
    path = export_model(source, tmp_path, "tensorrt", dtype="fp32", progress=False)
    assert assert_runs_on_plugins(gpu, log, monkeypatch, path, source, kinds).window == window


@pytest.mark.full
@pytest.mark.parametrize(("name", "dtype"), [("qwen3_5_text", "bf16"), ("mamba2", "fp16")])
def test_a_16_bit_hybrid_passes_parity_with_its_scans_state_in_fp32(gpu, exported, name, dtype):
    report = check(exported(name, "tensorrt", dtype))
    assert (report.backend, report.passed) == ("tensorrt on Stand-in", True)


def test_states_that_outgrow_tensorrts_tensors_are_refused(machine, exported, monkeypatch):
    monkeypatch.setattr(spec, "most_slots", lambda _: 2**20)
    with machine.own_cache(), pytest.raises(twostroke.TwostrokeError, match=r"recurrent states.*Lower max_batch"):
        twostroke.build(exported("qwen3_5_text", "tensorrt"), max_batch=5)


@pytest.mark.full
def test_a_scan_that_the_plugin_cannot_take_is_refused_at_export(tmp_path):
    with pytest.raises(twostroke.UnsupportedModelError, match="key size is 260"):
        export_model(tiny_model("mamba2", state_size=260), tmp_path, "tensorrt", progress=False)
