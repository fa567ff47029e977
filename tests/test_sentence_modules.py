"""Dense and the other modules that follow sentence-transformers' Transformer, and the check that covers them."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from torch import nn

import twostroke
from tests.helpers import assert_close, reseal
from tests.sentence_models import LONG, PAIRS, TEXTS, WIDTH, edit, exported, save_modules, save_plain
from twostroke import RequestError, TwostrokeError, UnsupportedModelError
from twostroke.export import export_model
from twostroke.exporter.sentence_files import read_sentence_files
from twostroke.parity import check
from twostroke.runtime import activations, pooling

TOKENS = {"module_input_name": "token_embeddings"}


def save(folder, modules, kind=SentenceTransformer, **options):
    body = Transformer(str(save_plain(folder / "plain")))
    return save_modules(folder / "source", kind, [body, *modules], **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    modules = [
        Dense(WIDTH, 24, activation_function=nn.GELU(), **TOKENS),
        Normalize(),  # there is no vector yet, so it does nothing
        Normalize(**TOKENS),
        Pooling(24, Pooling.POOLING_MODES, include_prompt=False),
        Normalize(),
        Dense(6 * 24, 20, bias=False, use_residual=True),
        Dropout(),
        Dense(20, 5, module_output_name="unread"),
        LayerNorm(20),
        Dense(20, 20, activation_function=None, use_residual=True),
        Normalize(),
    ]
    return save(tmp_path_factory.mktemp("modules"), modules, prompts={"query": "Ask: "}, truncate_dim=12)


@pytest.fixture(scope="module")
def path(source):
    return export_model(source, source.with_name("bundle"), "cpu", progress=False)


@pytest.fixture
def copied(source, tmp_path):
    return shutil.copytree(source, tmp_path / "source")


def test_every_module_in_a_mixed_order_gives_sentence_transformers_vectors(source, path):
    reference = SentenceTransformer(str(source), device="cpu")
    model = twostroke.load(path, threads=1)
    many = [LONG[index % 7 : index * 13 % 30] for index in range(300)]
    assert_close(model.embed(many), reference.encode(many))
    assert_close(model.embed(TEXTS, "query"), reference.encode(TEXTS, prompt_name="query"))
    assert_close(model.encode(TEXTS).embeddings, reference.encode(TEXTS))
    assert model.embed([]).shape == model.encode([]).embeddings.shape == (0, 12)


def test_parity_finds_a_changed_dense_weight_in_the_bundle_or_in_the_model(path, copied, tmp_path):
    assert check(path, against=copied).passed
    state = safetensors.torch.load((copied / "6_Dense/model.safetensors").read_bytes())
    state["residual.weight"][3, 5] += 0.5
    safetensors.torch.save_file(state, copied / "6_Dense/model.safetensors")
    report = check(path, against=copied)
    assert not report.passed
    assert "the model's modules" in str(report)

    bundle = shutil.copytree(path, tmp_path / "bundle")
    weights = dict(np.load(bundle / "pooling_weights.npz"))
    weights["1.linear.bias"][0] += 0.1
    np.savez(bundle / "pooling_weights.npz", **weights)
    reseal(bundle)
    assert not check(bundle).passed


def test_parity_finds_a_fault_in_the_runtimes_pooling_or_activation(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(activations.ACTIVATIONS, "GELU", activations.ACTIVATIONS["SiLU"])
        assert not check(path).passed
    monkeypatch.setattr(pooling, "_pool_one", lambda mode, rows, _, right=pooling._pool_one: right(mode, rows, 0))
    assert not check(path).passed


@pytest.mark.full
def test_export_publishes_nothing_if_the_pooling_is_wrong(source, tmp_path, monkeypatch):
    monkeypatch.setattr(pooling, "_pool_one", lambda _mode, rows, _start: rows[0])
    with pytest.raises(UnsupportedModelError, match="after pooling"):
        exported(source, tmp_path)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.full
@pytest.mark.parametrize("labels", [1, 3])
def test_a_cross_encoder_may_score_through_pooling_and_dense(tmp_path, labels):
    last = Dense(WIDTH, labels, activation_function=None, module_output_name="scores")
    modules = [Pooling(WIDTH, "cls"), Dense(WIDTH, WIDTH, False, nn.GELU()), LayerNorm(WIDTH), last]
    source = edit(save(tmp_path, modules, CrossEncoder), {"config_sentence_transformers.json": {"activation_fn": None}})
    reference = CrossEncoder(str(source), device="cpu")
    model = exported(source, tmp_path)
    assert_close(model.predict(PAIRS), reference.predict(PAIRS))
    encoded = model.encode(PAIRS, truncate=True)
    assert_close(encoded.logits, reference.predict(PAIRS, activation_fn=nn.Identity()).reshape(-1, labels))
    assert encoded.embeddings is None
    assert check(tmp_path / "bundle", against=source).passed
    with pytest.raises(RequestError, match="Use predict"):
        model.embed("Fox")


def test_pickled_weights_are_read_and_pickled_code_is_never_run(source, copied, tmp_path):
    state = safetensors.torch.load((copied / "1_Dense/model.safetensors").read_bytes())
    (copied / "1_Dense/model.safetensors").unlink()
    torch.save(state, copied / "1_Dense/pytorch_model.bin")
    found = read_sentence_files(str(copied)).pooling_weights
    np.testing.assert_equal(found, read_sentence_files(str(source)).pooling_weights)

    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(state | {"code": Code()}, copied / "1_Dense/pytorch_model.bin")
    with pytest.raises(TwostrokeError, match="more than tensors"):
        read_sentence_files(str(copied))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"1_Dense/config.json": {"activation_function": "own.GELU"}}, r"activation_function of 1_Dense .* own\.GELU"),
        ({"1_Dense/config.json": {"activation_function": "torch.nn.PReLU"}}, "PReLU"),
        ({"1_Dense/config.json": {"activation_function": "torch.nn.Softmax"}}, "softmax before its Pooling"),
        ({"1_Dense/config.json": {"novelty": 1}}, "novelty"),
        ({"1_Dense/config.json": {"bias": False}}, "the file holds .*linear.bias"),
        ({"1_Dense/config.json": {"out_features": 7}}, r"needs .*\(7, 32\)"),
        ({"1_Dense/config.json": {"module_input_name": "absent"}}, "nothing before its Dense writes absent"),
        ({"1_Dense/config.json": None}, "1_Dense/config.json .* missing"),
        ({"1_Dense/model.safetensors": None}, "no model.safetensors"),
    ],
)
def test_a_dense_module_that_we_cannot_follow_is_refused_by_name(copied, changes, words):
    with pytest.raises(TwostrokeError, match=words):
        read_sentence_files(str(edit(copied, changes)))


@pytest.mark.full
def test_layers_whose_widths_do_not_meet_are_refused(copied, tmp_path):
    edit(copied, {"4_Pooling/config.json": {"pooling_mode": "mean"}})
    with pytest.raises(UnsupportedModelError, match="module 6, a Dense, takes vectors of 144 numbers, and is given 24"):
        exported(copied, tmp_path)
