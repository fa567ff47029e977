"""tests/data holds two checkpoints that fairseq 0.12.2 trained, each with fairseq's own logits for one text."""

import argparse
import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import twostroke
from tests.helpers import torch_logits
from twostroke.export import export_model
from twostroke.exporter.source import load_model
from twostroke.exporter.text_files import load_text_model

DATA = Path(__file__).parent / "data"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "sinusoidal-tied", tmp_path / "model")


def expected_in(folder):
    return json.loads((folder / "expected.json").read_text(encoding="utf-8"))


def rewrite(folder, change, **options):
    with torch.serialization.safe_globals([argparse.Namespace]):
        content = torch.load(folder / "checkpoint_best.pt")
    change(content)
    torch.save(content, folder / "checkpoint_best.pt", **options)


@pytest.mark.parametrize(("name", "target"), [("sinusoidal-tied", "cpu"), ("learned-untied", "tensorrt")])
def test_logits_and_ids_are_fairseqs(tmp_path, name, target):
    expected = expected_in(DATA / name)
    model = twostroke.load(export_model(DATA / name, tmp_path, target, dtype="fp32"), "onnxruntime")
    assert model.tokenizer.encode(expected["text"]).ids == expected["token_ids"]
    np.testing.assert_allclose(model.forward(expected["text"]), expected["logits"], rtol=0, atol=1e-4)
    result = model.generate("the cat", max_new_tokens=3)
    assert result.token_ids[0] == np.argmax(expected["logits"][2])
    assert result.text.startswith(" ")


def as_release_0_9(content):
    content["args"], tensors = argparse.Namespace(**content.pop("cfg")["model"]), content["model"]
    del tensors["decoder.output_projection.weight"]
    for prefix in ("decoder.layers.0.self_attn.", "decoder.layers.1.self_attn."):
        for kind in ("weight", "bias"):
            tensors[f"{prefix}in_proj_{kind}"] = torch.cat([tensors.pop(f"{prefix}{x}_proj.{kind}") for x in "qkv"])


@pytest.mark.parametrize("era", ["0.9", "omegaconf"])
def test_other_releases_files_give_the_same_logits(folder, monkeypatch, era):
    if era == "0.9":
        rewrite(folder, as_release_0_9, _use_new_zipfile_serialization=False)
    else:  # the same shape of pickle as omegaconf's, from a module that is gone by the time it is read
        node = type("Node", (types.SimpleNamespace,), {"__module__": "absent"})

        def wrapped(value):
            return (
                node(_content={k: wrapped(v) for k, v in value.items()})
                if isinstance(value, dict)
                else node(_val=value)
            )

        def change(content):
            content["cfg"]["model"]["add_bos_token"] = "${task.add_bos_token}"
            content["cfg"] = wrapped(content["cfg"])

        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "absent", types.SimpleNamespace(Node=node))
            rewrite(folder, change)
    model, expected = load_model(folder, "fp32"), expected_in(folder)
    np.testing.assert_allclose(torch_logits(model, expected["token_ids"]), expected["logits"], rtol=0, atol=1e-4)
    assert model.generation_config.bos_token_id == 2


def test_no_code_in_the_file_is_run(folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copyfile, (str(folder / "dict.txt"), str(tmp_path / "ran"))

    rewrite(folder, lambda content: content.update(extra_state=Payload()))
    load_model(folder, "fp32")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content["cfg"]["model"].update(adaptive_input=True), "adaptive_input"),
        (lambda content: content["cfg"]["model"].update(scale_attn=True), "scale_attn"),
        (lambda content: content["model"].update({"decoder.project_in_dim.weight": torch.ones(1)}), "project_in_dim"),
        (lambda content: content["model"].pop("decoder.layers.1.fc2.bias"), r"layers\.1\.fc2\.bias"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, change, words):
    rewrite(folder, change)
    with pytest.raises(twostroke.UnsupportedModelError, match=words):
        load_model(folder, "fp32")


def test_a_dictionary_from_windows_works_and_a_wrong_one_is_named(folder):
    model = load_model(folder, "fp32")
    expected = expected_in(folder)
    lines = (folder / "dict.txt").read_text().splitlines()
    (folder / "dict.txt").write_bytes(("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").encode())
    assert load_text_model(folder, model, None).tokenizer.encode(expected["text"]).ids == expected["token_ids"]
    for text, words in ("\n".join(lines[1:]), "39 tokens"), ("the\n", "line 1"):
        (folder / "dict.txt").write_text(text)
        with pytest.raises(twostroke.TwostrokeError, match=words):
            load_text_model(folder, model, None)
