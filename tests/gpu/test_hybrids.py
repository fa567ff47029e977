"""Models with recurrent layers, as real engines and over the stand-in GPU."""

import pytest

import twostroke
from tests.families import family
from tests.gpu.test_engines import builds_in
from tests.helpers import assert_close, lengths, tokens, torch_logits
from twostroke.parity import check

RECURRENT = ("TwostrokeCausalConv", "TwostrokeGatedDelta")
# One hybrid runs by default. Beside each, the nodes that its mixer becomes.
HYBRIDS = [
    ("qwen3_5_text", RECURRENT),
    *(pytest.param(name, RECURRENT, marks=pytest.mark.full) for name in ("mamba2", "jamba")),
    pytest.param("lfm2", RECURRENT[:1], marks=pytest.mark.full),
]


@pytest.mark.parametrize(("name", "kinds"), HYBRIDS)
def test_each_mixer_is_plugin_layers_and_they_generate_torchs_tokens(gpu, exported, name, kinds):
    path = exported(name, "tensorrt")
    builds = builds_in(gpu, twostroke.build(path))
    assert len(builds) == 2
    for build in builds.values():
        ours = [node.op_type for node in build.graph.graph.node if node.domain == "twostroke"]
        assert set(ours) & set(RECURRENT) == set(kinds)
        assert build.plugin_layers == len(ours)

    prompts = [tokens(5), tokens(20), tokens(1)]  # three rows, so that a CUDA graph has a filler
    replays = gpu.driver.replays
    with twostroke.load(path) as model:
        assert_close(model.forward(prompts[1]), torch_logits(family(name), prompts[1]))
        results = model.generate(prompts, **lengths(6))
    assert gpu.driver.replays > replays
    for prompt, result in zip(prompts, results, strict=True):
        logits = torch_logits(family(name), [*prompt, *result.token_ids[:-1]])
        assert list(result.token_ids) == logits[-6:].argmax(-1).tolist()


@pytest.mark.full
@pytest.mark.parametrize(("name", "dtype"), [("qwen3_5_text", "bf16"), ("mamba2", "fp16")])
def test_a_16_bit_hybrid_passes_parity_with_its_scans_state_in_fp32(gpu, exported, name, dtype):
    report = check(exported(name, "tensorrt", dtype))
    assert (report.backend, report.passed) == ("tensorrt on Stand-in", True)
