"""What a bundle cannot represent is refused by name, and nothing is published."""

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

from tests.tiny import tiny_model
from twostroke import UnsupportedModelError
from twostroke.export import export_model
from twostroke.exporter import probe


def assert_refused(model, tmp_path, words, **options):
    with pytest.raises(UnsupportedModelError, match=words):
        export_model(model, tmp_path / "bundle", "cpu", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model_type", "settings", "words"),
    [
        ("rwkv", {}, "no attention"),
        ("minimax", {}, r"mixes tokens.*layers\.1\.self_attn"),
        ("deepseek_v32", {}, "sparse attention"),
        ("inkling_text", {}, "position bias"),
        ("bert", {"is_decoder": False}, "not causal"),
        ("falcon", {"alibi": True}, "mask|bias"),
        ("mixtral", {"hidden_act": "gelu"}, "other than SwiGLU"),
    ],
)
def test_features_are_refused_by_name(tmp_path, model_type, settings, words):
    assert_refused(tiny_model(model_type, **settings), tmp_path, words)


def test_other_kinds_of_model_are_refused(tmp_path):
    config = T5Config(vocab_size=16, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    assert_refused(T5ForConditionalGeneration(config), tmp_path, "encoder-decoder")


def test_a_branch_on_the_length_is_refused(tmp_path):
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, hidden: 2 * hidden if hidden.shape[1] > 100 else hidden)
    assert_refused(model, tmp_path, "another path")


@pytest.mark.full
def test_fp16_overflow_is_refused(tmp_path):
    model = tiny_model("llama")
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight *= 1e3
        model.model.layers[0].mlp.up_proj.weight *= 1e3
    assert_refused(model, tmp_path, r"layers\.0\.mlp\.down_proj gives values up to .*bf16 or fp32", dtype="fp16")


def test_the_closing_check_catches_what_the_probe_misses(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_first_difference", lambda *_: None)
    model = tiny_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + 0.01 * hidden.cumsum(1))
    assert_refused(model, tmp_path, "do not give torch's answers")
