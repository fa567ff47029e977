"""Bundles that a release wrote keep opening. `answers.json` holds what that release gave for them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import twostroke
from tests.helpers import assert_state_is_the_graphs, edit_json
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


@pytest.mark.parametrize("name", ["decoder", "quantized", "tensorrt"])
def test_the_migration_lists_a_decoders_state(name):
    assert_state_is_the_graphs(FORMAT_1 / name)


def test_an_encoder_without_pooling_cuts_no_text_unasked(tmp_path):
    bundle = shutil.copytree(FORMAT_1 / "encoder", tmp_path / "bundle")
    encoding = json.loads((bundle / "manifest.json").read_text())["encoding"]
    edit_json(bundle / "manifest.json", encoding=encoding | {"pooling": None})
    encoder = twostroke.load(bundle)
    assert encoder.encode(["The Fox"]).embeddings is None
    with pytest.raises(twostroke.RequestError, match="truncate=True"):
        encoder.encode(["the lazy dog " * 99])
    with pytest.raises(twostroke.RequestError, match="Export it again"):
        encoder.embed("The Fox")


@pytest.mark.parametrize("field", ["weights_sha256", "encoding", "task", "layers"])
def test_a_damaged_field_is_named(tmp_path, field):
    bundle = shutil.copytree(FORMAT_1 / "decoder", tmp_path / "bundle")
    edit_json(bundle / "manifest.json", **{field: 7})
    with pytest.raises(twostroke.BundleError, match=rf"manifest\.json.*{field}"):
        twostroke.load(bundle)


def test_a_module_answers_as_it_did():
    outputs = twostroke.load(FORMAT_1 / "module")(x=np.arange(24).reshape(1, 3, 8) / 24)
    np.testing.assert_allclose(outputs["output"], ANSWERS["module"], atol=1e-5)
