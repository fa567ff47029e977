"""A multimodal checkpoint is saved whole, and exports as its text model."""

import onnx_ir as ir
import pytest

import twostroke
from tests.helpers import assert_close, tokens, torch_logits
from tests.tiny import tiny_multimodal
from twostroke.export import export_model
from twostroke.exporter.source import load_model


@pytest.mark.parametrize("model_type", ["qwen3_5", "llama4", "mistral3"])
def test_the_text_model_is_loaded_with_its_own_weights(tmp_path, model_type):
    source = tiny_multimodal(model_type)
    source.save_pretrained(tmp_path)
    assert_close(torch_logits(load_model(tmp_path, "fp32"), tokens(9)), torch_logits(source, tokens(9)))


@pytest.mark.full
def test_a_type_with_no_class_for_text_alone_exports_without_its_towers(tmp_path):
    source = tiny_multimodal("mistral3")
    source.save_pretrained(tmp_path / "saved")
    path = export_model(tmp_path / "saved", tmp_path / "bundle", "cpu", tokenizer=False, progress=False)
    assert_close(twostroke.load(path, threads=1).forward(tokens(100)), torch_logits(source, tokens(100)))
    assert not [name for name in ir.load(path / "prefill.onnx").graph.initializers if ".vis" in name]
