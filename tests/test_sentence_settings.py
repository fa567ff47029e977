"""Each setting that sentence-transformers saves gives its answer here, or is refused by name."""

from typing import get_args

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.helpers import assert_close
from tests.sentence_models import (
    LONG,
    PAIRS,
    POSITIONS,
    TEXTS,
    WIDTH,
    edit,
    exported,
    save_embedder,
    save_plain,
    save_reranker,
    tokenizer,
)
from twostroke import RequestError, TwostrokeError, UnsupportedModelError
from twostroke.bundle.manifest import Activation, Pooling, PoolingMode
from twostroke.exporter.sentence_files import read_sentence_files
from twostroke.parity import check
from twostroke.runtime.activations import ACTIVATIONS
from twostroke.runtime.pooling import pool

MODEL, TEXT, POOLING = "config_sentence_transformers.json", "sentence_bert_config.json", "1_Pooling/config.json"
PROMPTS = {"prompts": {"query": "Ask: ", "glued": "Ab", "all": LONG, "none": None}, "default_prompt_name": "query"}
OLD_TANH = {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"}
NEWER_RELU = {"sentence_transformers": {"activation_fn": "torch.nn.ReLU"}}


def cases(quick, full):
    slow = [pytest.param(value, id=name, marks=pytest.mark.full) for name, value in full.items()]
    return [pytest.param(value, id=name) for name, value in quick.items()] + slow


EMBEDDERS = cases(
    {
        "an older file's length and lower-casing, with prompts left out of the pooling": {
            TEXT: None,
            "sentence_roberta_config.json": {"max_seq_length": 20, "do_lower_case": True},
            MODEL: PROMPTS,
            POOLING: {"include_prompt": False},
            "modules.json": lambda m: m[:2],
        },
        "tokenizer arguments and truncate_dim": {
            TEXT: {
                "max_seq_length": 30,
                "tokenizer_args": {"model_max_length": 12, "truncation_side": "left", "do_lower_case": True},
                "model_args": {"trust_remote_code": True},
            },
            MODEL: PROMPTS | {"truncate_dim": 40},
        },
    },
    {
        "as saved": {},
        "the tokenizer's length": {"tokenizer_config.json": {"model_max_length": 9}},
        "a length past the tokenizer's": {
            "tokenizer_config.json": {"model_max_length": 9},
            TEXT: {"max_seq_length": 20},
        },
        "a length for each call": {TEXT: {"max_seq_length": 20, "processing_kwargs": {"text": {"max_length": 7}}}},
        "accents": {TEXT: {"processor_kwargs": {"strip_accents": True, "tokenize_chinese_chars": False}}},
        "older pooling flags": {
            POOLING: lambda _: {
                "word_embedding_dimension": WIDTH,
                "pooling_mode_mean_tokens": True,
                "pooling_mode_cls_token": True,
            }
        },
        "no pooling flag": {POOLING: lambda _: {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": False}},
        "no other files": {TEXT: None, MODEL: None},
        "no modules.json": {"modules.json": None, TEXT: {"max_seq_length": 8}},
    },
)


@pytest.mark.parametrize("changes", EMBEDDERS)
def test_embed_is_sentence_transformers(tmp_path, changes):
    source = edit(save_embedder(tmp_path / "source"), changes)
    reference, model = SentenceTransformer(str(source), device="cpu"), exported(source, tmp_path)
    for name in None, *reference.prompts:
        expected = reference.encode([*TEXTS, PAIRS[1]], prompt_name=name)
        assert_close(model.embed([*TEXTS, PAIRS[1]], prompt_name=name), expected)
    if "modules.json" not in changes or changes["modules.json"]:
        assert_close(model.encode(TEXTS).embeddings, reference.encode(TEXTS))


def test_a_prompt_that_takes_every_token_pools_as_in_sentence_transformers():
    modes, states = get_args(PoolingMode), torch.arange(1.0, 13).reshape(1, 3, 4)
    expected = modules.Pooling(4, modes, include_prompt=False)({"token_embeddings": states, "prompt_length": 3})
    found = pool(Pooling(modes), {}, states.numpy(), [3])
    np.testing.assert_array_equal(found, expected["sentence_embedding"].numpy())


def test_the_transformer_may_be_in_a_subfolder(tmp_path):
    source = save_embedder(tmp_path / "source")
    edit(source, {TEXT: {"max_seq_length": 11}, "modules.json": lambda m: [m[0] | {"path": "0_Transformer"}, *m[1:]]})
    (source / "0_Transformer").mkdir()
    for file in list(source.iterdir()):
        if file.is_file() and file.name not in (MODEL, "modules.json"):
            file.rename(source / "0_Transformer" / file.name)
    assert_close(exported(source, tmp_path).embed(TEXTS), SentenceTransformer(str(source)).encode(TEXTS))
    assert check(tmp_path / "bundle", against=source).passed


@pytest.mark.full
def test_a_model_in_memory_takes_its_sources_settings_and_the_callers_tokenizer_is_left_alone(tmp_path):
    source = edit(save_embedder(tmp_path / "source"), {TEXT: {"max_seq_length": 20, "do_lower_case": True}})
    reference, own = SentenceTransformer(str(source)), tokenizer()
    assert_close(exported(reference[0].model, tmp_path, tokenizer=own).embed(TEXTS), reference.encode(TEXTS))
    assert own.encode("Fox") == tokenizer().encode("Fox")


@pytest.mark.full
def test_a_length_past_the_table_of_positions_ends_with_it(tmp_path):
    source = save_embedder(tmp_path / "source")
    expected = SentenceTransformer(str(source)).encode(TEXTS)
    assert_close(exported(edit(source, {TEXT: {"max_seq_length": 500}}), tmp_path).embed(TEXTS), expected)


@pytest.mark.full
def test_a_text_that_sentence_transformers_reads_past_the_bundles_length_is_refused(tmp_path):
    source = edit(save_embedder(tmp_path / "source", kind=transformers.LlamaConfig), {TEXT: {"max_seq_length": 500}})
    model = exported(source, tmp_path)
    assert_close(model.embed(TEXTS[:3]), SentenceTransformer(str(source)).encode(TEXTS[:3]))
    with pytest.raises(RequestError, match=f"holds {POSITIONS}"):
        model.embed(LONG)


RERANKERS = cases(
    {
        "its length, prompts and newest activation": (
            {"max_length": 21, "activation_fn": torch.nn.Softplus(), **PROMPTS},
            {"config.json": OLD_TANH | NEWER_RELU, TEXT: {"do_lower_case": True}},
        ),
        "the oldest activation": ({"labels": 3, "max_length": 20}, {"modules.json": None, "config.json": OLD_TANH}),
        "a plain classifier": ({}, {"modules.json": None, MODEL: {"activation_fn": "torch.nn.Tanh"}}),
    },
    {
        "as saved": ({}, {}),
        "three labels": ({"labels": 3}, {"modules.json": None}),
        "the config's activation": ({"labels": 3}, {MODEL: {"activation_fn": None}, "config.json": NEWER_RELU}),
        "cut from the left": ({"max_length": 20}, {"tokenizer_config.json": {"truncation_side": "left"}}),
        "max_seq_length": ({}, {TEXT: {"max_seq_length": 15}}),
        "no token types": ({}, {TEXT: {"tokenizer_args": {"model_input_names": ["input_ids", "attention_mask"]}}}),
    },
)


@pytest.mark.parametrize("case", RERANKERS)
def test_predict_is_the_cross_encoders(tmp_path, case):
    options, changes = case
    source = edit(save_reranker(tmp_path / "source", **options), changes)
    reference, model = CrossEncoder(str(source), device="cpu"), exported(source, tmp_path)
    for name in None, *reference.prompts:
        assert_close(model.predict(PAIRS, name), reference.predict(PAIRS, prompt_name=name))
    for pair in PAIRS[1], list(PAIRS[0]):
        assert_close(model.predict(pair), reference.predict(pair))
    assert len(model.predict([])) == 0

    logits = reference.predict(PAIRS, activation_fn=torch.nn.Identity()).reshape(len(PAIRS), -1)
    assert_close(model.encode(PAIRS, truncate=True).logits, logits)
    if reference.max_seq_length < POSITIONS:
        assert_close(model.encode(PAIRS).logits, logits)
    else:
        with pytest.raises(RequestError, match="truncate=True"):
            model.encode(PAIRS)
    with pytest.raises(RequestError, match="Use predict"):
        model.embed(TEXTS)
    with pytest.raises(RequestError, match="flat list of 3"):
        model.predict(TEXTS[:3])


@pytest.mark.full
def test_a_real_reranker_keeps_its_saved_length(tmp_path):
    CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", max_length=32).save_pretrained(str(tmp_path / "source"))
    reference = CrossEncoder(str(tmp_path / "source"))
    assert_close(exported(reference.model, tmp_path).predict(PAIRS), reference.predict(PAIRS))


@pytest.mark.parametrize("name", get_args(Activation))
def test_an_activation_is_torchs(name):
    logits = torch.tensor([[-200, 0.5, 200], [1, -2, 0]])
    with np.errstate(over="raise"):
        found = ACTIVATIONS[name](logits.numpy())
    layer = getattr(torch.nn, name)(**{"dim": 1} if "max" in name else {})
    np.testing.assert_allclose(found, layer(logits).numpy(), rtol=1e-5, atol=1e-7)


def test_an_activation_of_the_models_own_is_refused_and_never_imported(tmp_path, monkeypatch):
    source = edit(save_reranker(tmp_path / "source"), {MODEL: {"activation_fn": "own.Sigmoid"}})
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(source)
    with pytest.raises(UnsupportedModelError, match=r"activation_fn is own\.Sigmoid"):
        exported(source, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.full
def test_a_plain_model_embeds_through_its_chat_template_and_encodes_without_it(tmp_path):
    source = save_plain(tmp_path / "source")
    (source / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    model = exported(source, tmp_path)
    assert model.encode("Fox").token_ids == [tokenizer().encode("Fox")]
    texts = [text for text in TEXTS if "[SEP]" not in text]  # in a template, a control token stays text
    assert_close(model.embed(texts), SentenceTransformer(str(source)).encode(texts))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({TEXT: {"novelty": 1}}, "novelty"),
        ({MODEL: {"novelty": 1}}, "novelty"),
        ({POOLING: {"novelty": 1}}, "novelty"),
        ({TEXT: {"tokenizer_args": {"vocab_file": "other.txt"}}}, "tokenizer argument vocab_file"),
        ({TEXT: {"config_args": {"hidden_act": "relu"}}}, "config argument hidden_act"),
        ({TEXT: {"model_kwargs": {"variant": "ema"}}}, "model argument variant"),
        ({TEXT: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "add_special_tokens"),
        ({TEXT: {"processing_kwargs": {"common": {"truncation": "only_second"}}}}, "only_second"),
        ({TEXT: {"modality_config": {"message": {}}}}, "modality_config"),
        ({TEXT: {"modality_config": {"image": {}}}}, "modality_config's image"),
        ({TEXT: {"transformer_task": "text-generation"}}, "text-generation"),
        ({TEXT: {"transformer_task": "fill-mask"}}, "fill-mask"),
        ({TEXT: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
        ({TEXT: {"query_length": 8}}, "query_length"),
        ({"2_Normalize/config.json": {"novelty": 1}}, "novelty"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"modules.json": lambda m: [m[1], m[0], m[2]]}, "Pooling, Transformer, Normalize"),
        ({"modules.json": lambda m: [m[0], m[2]]}, "none of them writes sentence_embedding"),
        ({"modules.json": lambda m: [*m[:2], m[2] | {"name": "1"}]}, "the same name"),
        ({"modules.json": lambda m: [*m[:2], m[2] | {"type": "sentence_transformers.models.Router"}]}, "Router"),
        ({"modules.json": lambda m: [m[0] | {"type": "own.Transformer"}, *m[1:]]}, "own.Transformer"),
        ({"modules.json": lambda m: [m[0] | {"path": "../plain"}, *m[1:]]}, "leads out"),
        ({MODEL: {"default_prompt_name": "absent"}}, "absent"),
        ({TEXT: {"max_seq_length": "long"}}, "max_seq_length"),
        ({POOLING: {"pooling_mode": "median"}}, "median"),
        ({POOLING: None}, "1_Pooling/config.json .* missing"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, changes, words):
    source = edit(save_embedder(tmp_path / "source"), changes)
    with pytest.raises(TwostrokeError, match=words):
        read_sentence_files(str(source))


def test_a_given_tokenizer_keeps_the_saved_length_and_needs_the_saved_arguments(tmp_path):
    source = save_reranker(tmp_path / "source", max_length=16)
    assert_close(
        exported(source, tmp_path, tokenizer=tokenizer()).predict(PAIRS), CrossEncoder(str(source)).predict(PAIRS)
    )
    edit(source, {TEXT: {"processor_kwargs": {"do_lower_case": True}}})
    with pytest.raises(TwostrokeError, match="do_lower_case=True"):
        exported(source, tmp_path, tokenizer=tokenizer(), force=True)


def test_a_decoders_body_is_pooled_by_its_last_token(tmp_path):
    source = save_plain(tmp_path / "source", transformers.AutoModelForCausalLM, kind=transformers.LlamaConfig)
    expected = SentenceTransformer(str(source), device="cpu").encode(LONG)
    assert_close(exported(transformers.AutoModel.from_pretrained(source), tmp_path).embed(LONG), expected)
