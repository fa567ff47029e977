"""Models with attention sinks, on every target."""

import sys
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import twostroke
from tests.cpu.graphs import op_types
from tests.cuda.test_provider import assert_decodes_on_the_gpu, provider  # noqa: F401 (a fixture)
from tests.gpu.test_engines import assert_builds_with_cpp_plugins, builds_in
from tests.helpers import assert_close, lengths, tokens, torch_generate, torch_logits
from tests.test_refusals import assert_refused
from tests.tiny import LENGTH, WINDOW, tiny_model
from twostroke import UnsupportedModelError
from twostroke.bundle.manifest import Bundle
from twostroke.cpu_kernels import library
from twostroke.export import export_model
from twostroke.exporter.attention import Mask, read_call


def new_model(name="granite_swa"):
    model = tiny_model(name)
    for path, parameter in model.named_parameters():
        if path.endswith("sinks"):  # large enough to matter beside many keys
            parameter.data = torch.linspace(-1, 5, len(parameter))
    return model


source = cache(new_model)


@pytest.fixture(scope="module")
def with_sinks(tmp_path_factory):
    @cache
    def export(name, target, dtype="fp32"):
        return export_model(source(name), tmp_path_factory.mktemp(name), target, dtype=dtype, progress=False)

    return export


def assert_answers_as_torch(model, name):
    assert_close(model.forward(tokens(LENGTH)), torch_logits(source(name), tokens(LENGTH)))
    prompts = [tokens(1), tokens(50)]
    for prompt, result in zip(prompts, model.generate(prompts, **lengths(2 * WINDOW)), strict=True):
        assert result.token_ids == torch_generate(source(name), prompt, **lengths(2 * WINDOW))


def test_the_cpu_gives_torchs_answers_with_our_kernels_and_without(with_sinks, monkeypatch):
    path = with_sinks("granite_swa", "cpu")
    if library.runnable_sets():
        assert "GroupQueryAttention" not in op_types(path / "prefill.onnx")
        assert_answers_as_torch(twostroke.load(path, threads=1), "granite_swa")
    monkeypatch.setenv(library.SWITCH, "0")
    assert_answers_as_torch(twostroke.load(path, threads=1), "granite_swa")


@pytest.mark.full
def test_the_plugins_give_torchs_answers_where_only_some_layers_have_sinks(gpu, with_sinks):
    path = with_sinks("mimo_v2_flash", "tensorrt")
    assert {layer.sinks for layer in Bundle.open(path).manifest.layers} == {False, True}
    with twostroke.load(path) as model:
        assert_answers_as_torch(model, "mimo_v2_flash")


@pytest.mark.full
@pytest.mark.parametrize("attention", ["plugin", "native"])
def test_tensorrt_builds_the_plugin_and_its_definition(machine, with_sinks, tmp_path, attention):
    path = with_sinks("granite_swa", "tensorrt", "fp16")
    with machine.own_cache():
        builds = builds_in(machine, twostroke.build(path, tmp_path, attention=attention))
    expected = len(Bundle.open(path).manifest.layers) if attention == "plugin" else 0
    assert [build.plugin_layers for build in builds.values()] == [expected, expected]


@pytest.mark.full
def test_the_cpp_plugin_builds_an_engine(cpp_plugins, with_sinks, tmp_path):
    assert_builds_with_cpp_plugins(cpp_plugins, with_sinks("granite_swa", "tensorrt", "fp16"), tmp_path)


@pytest.mark.full
def test_the_cuda_provider_takes_sinks_that_the_model_keeps_in_fp32(provider, with_sinks):  # noqa: F811
    assert_decodes_on_the_gpu(provider, with_sinks("flint", "cuda", "fp16"))


@pytest.mark.full
@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
@torch.no_grad()
def test_an_encoder_may_have_them(tmp_path, target):
    body = source().base_model
    path = export_model(body, tmp_path, target, dtype="fp32")
    model = twostroke.load(path, "onnxruntime", device="cpu", threads=1)
    rows = [tokens(7), tokens(1), tokens(40)]
    for row, found in zip(rows, model.encode(rows).last_hidden_state, strict=True):
        assert_close(found[: len(row)], body(torch.tensor([row])).last_hidden_state[0].numpy())


@pytest.mark.full
def test_a_model_that_scales_its_sinks_as_it_does_its_scores_is_caught(tmp_path, monkeypatch):
    model = new_model()
    modeling = sys.modules[type(model).__module__]

    def scaled(module, *heads, scaling, eager=modeling.eager_attention_forward, **options):
        changed = SimpleNamespace(**vars(module), sinks=module.sinks * scaling)
        return eager(changed, *heads, scaling=scaling, **options)

    monkeypatch.setattr(modeling, "eager_attention_forward", scaled)
    for layer in model.model.layers:
        layer.self_attn.scaling = 0.5
    assert_refused(model, tmp_path, "do not give torch's answers")


@pytest.mark.parametrize(
    "options", [{"sinks": torch.zeros(1, 4, 3, 1)}, {"s_aux": torch.zeros(2)}, {"s_aux": 1.0}], ids=str
)
def test_other_kinds_of_sinks_are_refused(options):
    heads = torch.zeros(1, 4, 3, 8)
    with pytest.raises(UnsupportedModelError, match="sinks other than one for each head"):
        read_call(heads, heads, heads, Mask(), options)
