"""Bundles that a release wrote keep opening. `answers.json` holds what that release gave for them."""

import json
from pathlib import Path

import numpy as np
import pytest

import twostroke
from twostroke.parity import check

FORMAT_1 = Path(__file__).parent / "data/format-1"
ANSWERS = json.loads((FORMAT_1 / "answers.json").read_text())


@pytest.mark.parametrize("name", ANSWERS)
def test_parity_passes(name):
    assert json.loads((FORMAT_1 / name / "manifest.json").read_text())["format_version"] == 1
    assert check(FORMAT_1 / name, backend="onnxruntime").passed


@pytest.mark.parametrize("name", ["decoder", "quantized", "tensorrt"])
def test_a_decoder_answers_as_it_did(name):
    model = twostroke.load(FORMAT_1 / name, "onnxruntime")
    result = model.generate("the quick fox", max_new_tokens=6)
    prompt = model.chat_prompt([{"role": "user", "content": "the dog"}])
    assert {"text": result.text, "token_ids": result.token_ids, "chat_prompt": prompt} == ANSWERS[name]


def test_an_encoder_answers_as_it_did():
    encoder = twostroke.load(FORMAT_1 / "encoder")
    encoded = encoder.encode(["The Fox", "the lazy dog " * 20])
    np.testing.assert_allclose(encoded.embeddings, ANSWERS["encoder"], atol=1e-5)
    with pytest.raises(twostroke.RequestError, match="Export it again"):
        encoder.embed("The Fox")


def test_a_module_answers_as_it_did():
    outputs = twostroke.load(FORMAT_1 / "module")(x=np.arange(24).reshape(1, 3, 8) / 24)
    np.testing.assert_allclose(outputs["output"], ANSWERS["module"], atol=1e-5)
