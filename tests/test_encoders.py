import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel, AutoTokenizer

import twostroke
from tests.families import tiny_tokenizer
from tests.helpers import assert_close, stored_weight, tokens
from tests.tiny import LENGTH, randomised, tiny_config
from twostroke import RequestError
from twostroke.export import export_model
from twostroke.exporter.source import load_model
from twostroke.parity import check

MINILM, CHINESE = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-chinese"
ROWS = [tokens(7), tokens(1), [*tokens(20), 0, *tokens(19)], tokens(7, 1)]  # 0 is the padding token
FAMILIES = ("bert", "roberta", "xlm-roberta", "distilbert", "albert")
HEADS = ("", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
QUICK = [
    *((family, head, "cpu", "fp32") for family, head in zip(FAMILIES, (*HEADS[1:], *HEADS), strict=False)),
    ("bert", "", "tensorrt", "fp16"),
    ("distilbert", HEADS[3], "cuda", "bf16"),
    ("gpt2", "", "cpu", "fp32"),
]
FULL = [(family, head, "cpu", "fp32") for family in FAMILIES for head in HEADS]
FULL += [(family, "", "tensorrt", "bf16") for family in (*FAMILIES, "gpt2")] + [("mistral", "", "cpu", "fp32")]
FULL += [("roberta", HEADS[1], "tensorrt", "fp32")]


@cache
def tiny(family, head=""):
    sizes = {"dim": 128, "hidden_dim": 48} if family == "distilbert" else {}
    config = tiny_config(
        CONFIG_MAPPING[family], vocab_size=320, is_decoder=False, num_labels=2 + ("Class" in head), **sizes
    )
    torch.manual_seed(0)
    return randomised(getattr(transformers, f"AutoModel{head}").from_config(config).eval())


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return export_model(
        tiny("bert"), tmp_path_factory.mktemp("bert"), "cpu", tokenizer=tiny_tokenizer(), progress=False
    )


@pytest.mark.parametrize(
    ("family", "head", "target", "dtype"),
    QUICK + [pytest.param(*x, marks=pytest.mark.full) for x in FULL if x not in QUICK],
)
@torch.no_grad()
def test_each_row_of_a_batch_is_torchs_for_it_alone(tmp_path, family, head, target, dtype):
    source = tiny(family, head)
    model = twostroke.load(export_model(source, tmp_path, target, dtype=dtype), "onnxruntime", device="cpu", threads=1)
    rows = [*ROWS, tokens(model.max_length)]
    encoded = model.encode(rows, layers=[0, -2])
    narrow = load_model(source, dtype)
    for index, row in enumerate(rows):
        expected, rounded = (each(torch.tensor([row]), output_hidden_states=True) for each in (source, narrow))
        last = expected.hidden_states[-1]
        own = (rounded.hidden_states[-1] - last).abs().max() / last.abs().max()  # torch's own error in this dtype
        found = {-1: encoded.last_hidden_state, **encoded.hidden_states}
        for layer, states in found.items():
            assert_close(states[index, : len(row)], expected.hidden_states[layer][0].numpy(), 1e-4 + 2 * float(own))
        assert encoded.attention_mask[index].sum() == len(row)
        if head == HEADS[3]:
            assert_close(encoded.end_logits[index, : len(row)], expected.end_logits[0].numpy(), 1e-4 + 8 * float(own))
            assert encoded.start_logits[index].argmax() < len(row)
        elif head:
            assert_close(encoded.logits[index][: expected.logits.shape[1]], expected.logits[0].numpy())
    assert (encoded.logits is None, encoded.embeddings) == (not head, None)
    assert not hasattr(model, "generate")


@pytest.mark.full
@pytest.mark.parametrize(("family", "head", "dtype"), [("roberta", HEADS[1], "fp32"), ("bert", "", "fp16")])
@torch.no_grad()
def test_packed_tokens_go_through_the_plugin(gpu, tmp_path, family, head, dtype):
    path = export_model(tiny(family, head), tmp_path, "tensorrt", dtype=dtype)
    with twostroke.load(path, max_batch=3) as model:
        encoded = model.encode(ROWS)
    assert list(gpu.builds.values())[-1].plugin_layers == 2
    expected = tiny(family, head)(torch.tensor(ROWS[3:]), output_hidden_states=True).hidden_states[-1][0]
    assert_close(encoded.last_hidden_state[3, :7], expected.numpy(), 1e-4 if dtype == "fp32" else 1e-2)


@pytest.mark.full
@torch.no_grad()
def test_bert_base_chinese_from_a_pytorch_model_bin_with_prefixed_keys(tmp_path):
    source, tokenizer = AutoModel.from_pretrained(CHINESE), AutoTokenizer.from_pretrained(CHINESE)
    transformers.AutoConfig.from_pretrained(CHINESE).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    torch.save({f"bert.{name}": x for name, x in source.state_dict().items()}, tmp_path / "model/pytorch_model.bin")
    encoded = twostroke.load(export_model(tmp_path / "model", tmp_path / "bundle", "cpu")).encode(
        ["我爱北京", ("你好吗", "很好")], layers=[-3]
    )
    for index, texts in enumerate([("我爱北京",), ("你好吗", "很好")]):
        expected = source(**tokenizer(*texts, return_tensors="pt"), output_hidden_states=True).hidden_states[-3][0]
        assert_close(encoded.hidden_states[-3][index, : len(expected)], expected.numpy())
    assert encoded.logits is None


def test_minilm_is_sentence_transformers_with_its_own_length_limit(exported):
    from sentence_transformers import SentenceTransformer

    texts = ["A fox.", "", "word " * 300 + "and a very different ending about engines", "  Ünïcode 北京 "]
    model, expected = twostroke.load(exported(MINILM)), SentenceTransformer(MINILM).encode(texts)
    encoded = model.encode(texts)
    assert_close(encoded.embeddings, expected)
    assert_close(model.embed(texts), expected)
    assert len(encoded.token_ids[2]) == 256
    assert len(model.encode(texts, truncate=False).token_ids[2]) > 300


def test_pooling_follows_the_models_own_files(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    tiny("bert").save_pretrained(tmp_path / "plain")
    tiny_tokenizer().save_pretrained(tmp_path / "plain")
    (tmp_path / "plain/chat_template.jinja").unlink()
    parts = [Transformer(str(tmp_path / "plain"), max_seq_length=9), Pooling(128, Pooling.POOLING_MODES)]
    source = SentenceTransformer(modules=parts, prompts={"query": "the "}, default_prompt_name="query")
    source.save(str(tmp_path / "model"), create_model_card=False)
    texts = ["fox", "the quick brown fox jumps over the lazy dog, and then the other animals watch"]
    encoded = twostroke.load(export_model(tmp_path / "model", tmp_path / "bundle", "cpu")).encode(texts)
    assert_close(encoded.embeddings, source.encode(texts))
    assert "".join(texts[0][start:stop] for start, stop in encoded.offsets[0]) == texts[0]

    modules = json.loads((tmp_path / "model/modules.json").read_text())
    (tmp_path / "model/modules.json").write_text(json.dumps([*modules, {"path": "2", "type": "models.Dense"}]))
    with pytest.raises(twostroke.UnsupportedModelError, match="Dense"):
        export_model(tmp_path / "model", tmp_path / "other", "cpu")


def test_any_number_of_inputs_keep_their_order(bert):
    model, rows = twostroke.load(bert, threads=1), [tokens(1 + 7 * i % 90, i) for i in range(150)]
    together = model.encode(rows).last_hidden_state
    for index in (0, 77, 149):
        assert_close(together[index, : len(rows[index])], model.encode(rows[index]).last_hidden_state[0])
    assert model.encode([]).last_hidden_state.shape == (0, 0, 128)


def test_an_over_long_text_is_refused_unless_the_caller_asks(bert):
    model, text = twostroke.load(bert), "the fox " * 200
    with pytest.raises(RequestError, match=r"input 2 of 2.*holds 160.*truncate=True"):
        model.encode(["fox", text])
    assert model.encode(text, truncate=True).token_ids == [tiny_tokenizer().encode(text)[:LENGTH]]


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ([[]], {}, "empty"),
        ([[999]], {}, "out of range"),
        (["a"], {"layers": [3]}, "from -3 to 2"),
        ([None], {}, "token ids"),
    ],
)
def test_bad_inputs_are_named(bert, given, options, words):
    with pytest.raises(RequestError, match=words):
        twostroke.load(bert).encode(given, **options)


@pytest.mark.parametrize(
    ("weight", "module"),
    [
        ("layer.1.attention.self.key.weight", "encoder.layer.1.attention.self.key"),
        ("layer.1.intermediate.dense.weight", "encoder.layer.1.intermediate.dense"),
        ("layer.0.output.LayerNorm.weight", "encoder.layer.0.output.LayerNorm"),
    ],
)
def test_parity_names_the_faulty_module(bert, tmp_path, weight, module):
    bundle = shutil.copytree(bert, tmp_path / "bundle")
    stored_weight(bundle, weight).flat[5] += 0.5
    first = check(bundle, against=tiny("bert")).first_divergence
    assert (first.layer, first.module) == (int(module.split(".")[2]), module)


def test_an_encoder_does_not_generate(bert, cli):
    assert "encode(texts)" in cli("generate", bert, "fox")[2]
    assert cli("parity", bert)[0] == 0
