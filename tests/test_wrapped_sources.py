"""torch.compile's wrappers and names, and sentence-transformers' objects."""

import copy
import gc
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, WeightedLayerPooling

from tests.adapters.helpers import lora, trained
from tests.families import family
from tests.helpers import assert_close, tokens, torch_logits
from tests.sentence_models import PAIRS, TEXTS, edit, exported, save_embedder, save_reranker
from tests.untouched import untouched
from twostroke import TwostrokeError, UnsupportedModelError, parity
from twostroke.export import export_model, export_module
from twostroke.exporter.source import load_model, recognise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compiled(target):
    def backend(*_):
        raise AssertionError("the compiled code ran")

    return torch.compile(target, backend=backend)


def with_compiled_blocks(model):
    model.model.layers = torch.nn.ModuleList(map(compiled, model.model.layers))
    return model


def with_compiled_forward(model):
    model.forward = compiled(model.forward)
    return model


def compiled_in_place(model):
    model.compile(backend=lambda *_: pytest.fail("the compiled code ran"))
    return model


WAYS = {
    "wrapper": compiled,
    "blocks": with_compiled_blocks,
    "both": lambda model: compiled(with_compiled_blocks(model)),
    "forward": with_compiled_forward,
    "in place": compiled_in_place,
    "peft": lambda model: compiled(peft.get_peft_model(model, lora())),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_model_loads_as_the_plain_one(way):
    source = WAYS[way](copy.deepcopy(family("llama")))
    with untouched(source):
        model = load_model(source, "fp32")
        assert_close(torch_logits(model, tokens(9)), torch_logits(family("llama"), tokens(9)))
    assert model.state_dict().keys() == family("llama").state_dict().keys()


@pytest.mark.parametrize(("way", "name"), [("wrapper", "gpt2"), ("blocks", "llama"), ("both", "mixtral")])
def test_a_checkpoint_with_the_names_of_a_compiled_model(tmp_path, way, name):
    family(name).config.save_pretrained(tmp_path)
    weights = WAYS[way](copy.deepcopy(family(name))).state_dict()
    assert any("_orig_mod" in key for key in weights)
    safetensors.torch.save_file({key: each.clone() for key, each in weights.items()}, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_model(tmp_path, "fp32").state_dict(), family(name).state_dict(), rtol=0, atol=0)


@pytest.mark.full
def test_compiled_models_and_modules_export(tmp_path):
    model = WAYS["both"](copy.deepcopy(family("llama")))
    with untouched(model):
        assert parity.check(export_model(model, tmp_path / "model", "cpu", progress=False), model).passed
    module = compiled(torch.nn.Linear(3, 2))
    bundle = export_module(module, {"input": torch.ones(4, 3)}, tmp_path / "module", "cpu", progress=False)
    assert parity.check(bundle, module).passed


@pytest.fixture
def embedder(tmp_path):
    return SentenceTransformer(str(save_embedder(tmp_path / "saved")), device="cpu")


def test_a_sentence_transformer_with_settings_that_were_never_saved(embedder, tmp_path):
    embedder.max_seq_length = 20
    embedder.truncate_dim = 50
    embedder.prompts = {"ask": "Who: "}
    embedder.default_prompt_name = "ask"
    embedder.tokenizer.truncation_side = "left"
    embedder[1].pooling_mode = ("max", "mean")
    del embedder[2]
    embedder.add_adapter(lora(["query", "value"], task_type="FEATURE_EXTRACTION"))
    expected = trained(embedder).encode(TEXTS)
    with untouched(embedder.train()):
        assert_close(exported(embedder, tmp_path).embed(TEXTS), expected)
        report = parity.check(tmp_path / "bundle", embedder)
    assert (report.passed, report.against) == (True, "SentenceTransformer")


@pytest.mark.full
def test_a_sentence_transformer_that_lowers_case(tmp_path):
    folder = edit(save_embedder(tmp_path / "saved"), {"sentence_bert_config.json": {"do_lower_case": True}})
    embedder = SentenceTransformer(str(folder), device="cpu")
    assert_close(exported(compiled(embedder), tmp_path).embed(TEXTS), embedder.encode(TEXTS))


@pytest.mark.full
def test_a_cross_encoder_with_settings_that_were_never_saved(tmp_path):
    reranker = CrossEncoder(str(save_reranker(tmp_path / "saved")), device="cpu", max_length=24)
    reranker.activation_fn = torch.nn.Tanh()
    expected = reranker.predict(PAIRS)
    with untouched(reranker):
        assert_close(exported(reranker, tmp_path).predict(PAIRS), expected)


def test_a_refusal_names_the_object(embedder, tmp_path):
    embedder.append(WeightedLayerPooling(32))
    with pytest.raises(UnsupportedModelError, match=r"^the SentenceTransformer has .*WeightedLayerPooling"):
        export_model(embedder, tmp_path / "bundle", "cpu")
    with pytest.raises(TwostrokeError, match="or a CrossEncoder, not a Linear"):
        export_model(torch.nn.Linear(2, 2), tmp_path / "bundle", "cpu")


UNSAVED = {
    r"activation_function of .*3_Dense is LeakyReLU\(negative_slope=0.3": lambda model: setattr(
        model[3], "activation_function", torch.nn.LeakyReLU(0.3)
    ),
    r"Softmax\(dim=0": lambda model: setattr(model[3], "activation_function", torch.nn.Softmax(0)),
    r"norm of .*4_LayerNorm is .*eps=0.1": lambda model: setattr(model[4].norm, "eps", 0.1),
    "1_Pooling has a forward hook": lambda model: model[1].register_forward_hook(lambda *_: None),
    "Transformer has its own preprocess": lambda model: setattr(model[0], "preprocess", lambda texts: {}),
    "Own has its own encode": lambda model: setattr(model, "__class__", type("Own", (type(model),), {"encode": None})),
}


@pytest.mark.parametrize("words", UNSAVED)
def test_what_the_save_would_drop_is_refused_by_name(embedder, words):
    width = embedder.get_embedding_dimension()
    embedder.extend([Dense(width, 8, activation_function=torch.nn.ReLU(inplace=True)), LayerNorm(8), Dropout(0.5)])
    recognise(with_compiled_forward(embedder))
    UNSAVED[words](embedder)
    with pytest.raises(UnsupportedModelError, match=words):
        recognise(embedder)


def test_the_arguments_of_a_cross_encoders_activation(tmp_path):
    reranker = CrossEncoder(str(save_reranker(tmp_path / "saved")), device="cpu", activation_fn=torch.nn.Softmax(-1))
    assert recognise(reranker).files.activation.endswith(".Softmax")
    for activation in torch.nn.GELU("tanh"), torch.nn.Softplus(beta=2), torch.nn.ELU(alpha=2):
        reranker.activation_fn = activation
        with pytest.raises(UnsupportedModelError, match=f"activation_fn is {type(activation).__name__}"):
            recognise(reranker)


def test_no_weights_are_written_and_no_folder_is_left(embedder):
    source = recognise(embedder)
    folder = Path(source.name)
    assert {file.suffix for file in folder.rglob("*") if file.is_file()} == {".json"}
    del source
    gc.collect()
    assert not folder.exists()
