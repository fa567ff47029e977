"""A loaded model holds its weights once, and needs nothing more of its files."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

import twostroke
from tests.helpers import python, tokens
from tests.test_encoders import MINILM
from tests.tiny import tiny_model
from twostroke.bundle import wire
from twostroke.cpu_kernels.library import SWITCH
from twostroke.export import export_model, export_module


@pytest.fixture(params=["", "0"], ids=["kernels", "no-kernels"])
def kernels(request, monkeypatch):
    monkeypatch.setenv(SWITCH, request.param)


def assert_outlives_its_files(path, tmp_path, run, **options):
    bundle = shutil.copytree(path, tmp_path / "copy")
    with twostroke.load(bundle, **options) as model:
        assert str(bundle) not in Path("/proc/self/maps").read_text()  # first, since truncating would kill the tests
        expected = np.array(run(model))
        for file in bundle.iterdir():
            with file.open("r+b") as opened:
                opened.write(b"\xff" * file.stat().st_size)
        np.testing.assert_array_equal(run(model), expected)
        for file in bundle.iterdir():
            os.truncate(file, 0)
        np.testing.assert_array_equal(run(model), expected)
    assert np.isfinite(expected).all()


@pytest.mark.parametrize(
    "kind",
    [("gpt2",), ("llama",), ("mixtral",), ("llama", "cpu", "bf16"), ("llama", "tensorrt"), ("llama", "cuda", "fp16")],
    ids="-".join,
)
def test_a_decoder_outlives_its_files(exported, tmp_path, kernels, kind):
    options = {"backend": "onnxruntime", "device": "cpu", "prefix_reuse": False}
    assert_outlives_its_files(exported(*kind), tmp_path, lambda model: model.forward(tokens(20)), **options)


def test_an_encoder_outlives_its_files(exported, tmp_path, kernels):
    assert_outlives_its_files(exported(MINILM), tmp_path, lambda model: model.encode(["High tide"]).embeddings)


def test_a_module_outlives_its_files(tmp_path):
    layers = [torch.nn.Embedding(50, 64), torch.nn.Conv1d(9, 16, 3), torch.nn.Linear(62, 200), torch.nn.LayerNorm(200)]
    feed = {"input": torch.randint(50, (2, 9))}
    path = export_module(torch.nn.Sequential(*layers), feed, tmp_path / "bundle", "cpu", progress=False)
    assert_outlives_its_files(path, tmp_path, lambda model: model(**feed)["output"])


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """Half of its 50 MB is a tied embedding, and half is matrices."""
    model = tiny_model("llama", vocab_size=50_000, intermediate_size=8192, tie_word_embeddings=True)
    return export_model(model, tmp_path_factory.mktemp("heavy") / "bundle", "cpu", progress=False)


@pytest.mark.full
def test_the_weights_are_in_memory_once(exported, heavy, kernels):
    code = """
import twostroke
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
twostroke.load(sys.argv[1]).forward([5])
before = resident()
model = twostroke.load(sys.argv[2])
model.forward([5])
print(resident() - before)"""
    run = python(code, exported(), heavy)
    assert 0.9 < int(run.stdout) / (heavy / "weights.bin").stat().st_size < 1.25


def test_stored_tensors_are_read_as_onnx_reads_them(exported):
    file = exported("gpt2") / "prefill.onnx"
    expected = [
        (name, each.dtype, each.shape.numpy(), each.offset, each.length, {node.op_type for node in value.consumers()})
        for name, value in ir.load(file).graph.initializers.items()
        if isinstance(each := value.const_value, ir.ExternalTensor)
    ]
    assert wire.stored_tensors(file.read_bytes()) == expected != []
