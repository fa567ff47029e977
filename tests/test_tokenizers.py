"""A bundle's text equals its transformers tokenizer's, or export says why it cannot."""

import copy
import json
import shutil

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import twostroke
from tests.families import family, tiny_tokenizer
from tests.helpers import GPT2, SMOLLM2, edit_json, reseal
from tests.tiny import tiny_model
from twostroke import RequestError, TwostrokeError, UnsupportedModelError
from twostroke.export import export_model
from twostroke.exporter.text_files import load_text_model
from twostroke.parity import check
from twostroke.text.codec import Codec
from twostroke.text.stream import TextStream

HUB = [GPT2, SMOLLM2, "google-bert/bert-base-uncased"]
MORE = ["google-t5/t5-small", "FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base", "google-bert/bert-base-cased"]


def converted(tokenizer, model=None):
    model = model or family("llama")
    return load_text_model(model, model, tokenizer)


@pytest.fixture
def source(tmp_path):
    family("llama").save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("name", HUB + [pytest.param(name, marks=pytest.mark.full) for name in MORE])
def test_real_tokenizers_are_kept_whole(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = converted(tokenizer, tiny_model("llama", vocab_size=len(tokenizer), hidden_size=16))
    kinds = {type(case).__name__ for case in text.cases}
    assert kinds == {"EncodeCase", "DecodeCase"} | ({"ChatCase"} if tokenizer.chat_template else set())
    assert not text.settings.refused_tokens


@pytest.mark.full
def test_split_special_tokens_is_honoured(source, tmp_path):
    edit_json(source / "tokenizer_config.json", split_special_tokens=True)
    expected = AutoTokenizer.from_pretrained(source)("a </s> b").input_ids
    assert 2 not in expected
    with twostroke.load(export_model(source, tmp_path / "bundle", "cpu")).prefill(["a </s> b"]) as state:
        assert state.token_ids == [expected]


@pytest.mark.parametrize("clean", [True, False])
def test_the_clean_up_of_spaces_is_honoured(clean):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "do", "n't", "go", "."])}, "?"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    text = converted(PreTrainedTokenizerFast(tokenizer_object=words, clean_up_tokenization_spaces=clean))
    found = TextStream(Codec(text.tokenizer, text.settings), []).read([1, 2, 3, 4])
    assert found == ("don't go." if clean else "do n't go .")


class Lowering(PreTrainedTokenizerFast):
    def _encode_plus(self, text, *arguments, **options):
        return super()._encode_plus(text.replace("İ", "i"), *arguments, **options)


class Stripping(PreTrainedTokenizerFast):
    def _decode(self, *arguments, **options):
        return super()._decode(*arguments, **options).strip()


class Prefacing(PreTrainedTokenizerFast):
    def apply_chat_template(self, messages, **options):
        return super().apply_chat_template([{"role": "system", "content": "Hi"}, *messages], **options)


@pytest.mark.parametrize(("kind", "words"), [(Lowering, "the text"), (Stripping, "decoding"), (Prefacing, "a chat")])
def test_a_class_that_changes_ids_or_text_is_refused_by_name(source, kind, words):
    with pytest.raises(UnsupportedModelError, match=f"{kind.__name__} does something.*{words}"):
        converted(kind.from_pretrained(source))


def test_a_token_that_a_class_treats_in_its_own_way_is_refused_when_it_is_used():
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    original = transformers.CodeLlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    text = converted(original)
    codec = Codec(text.tokenizer, text.settings)
    assert codec.encode("def f():").ids == original("def f():").input_ids
    with pytest.raises(RequestError, match=r"CodeLlamaTokenizer.*<FILL_ME>"):
        codec.encode("def <FILL_ME>():")


@pytest.mark.parametrize("rows", [319, 322, 384])
def test_a_resized_model_does_not_get_its_sources_tokenizer(source, rows):
    model = AutoModelForCausalLM.from_pretrained(source)
    assert load_text_model(model, model, None).tokenizer.get_vocab_size() == len(tiny_tokenizer())
    model.resize_token_embeddings(rows, mean_resizing=False)
    with pytest.raises(TwostrokeError, match="Pass the right one as tokenizer="):
        load_text_model(model, model, None)


@pytest.mark.full
def test_ordinary_tokens_must_fit_the_embedding_and_added_ones_need_not(tmp_path):
    size = len(tiny_tokenizer())
    with pytest.raises(TwostrokeError, match=f"{size} ordinary tokens"):
        converted(tiny_tokenizer(), tiny_model("llama", vocab_size=size - 1))
    assert converted(tiny_tokenizer(), tiny_model("llama", vocab_size=size + 64))
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<image>"])
    model = twostroke.load(export_model(tiny_model("llama", vocab_size=size), tmp_path, "cpu", tokenizer=tokenizer))
    assert model.generate("the fox", json_schema={"const": "<image>"}).text == '"<image>"'
    with pytest.raises(RequestError, match="<image>, is out of range"):
        model.generate("an <image>")


@pytest.mark.full
def test_export_warns_of_a_bundle_without_a_tokenizer(tmp_path, capsys):
    export_model(family("gpt2"), tmp_path, "cpu", progress=False)
    assert "warning: found no tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize("change", ["tokenizer", "template", "setting"])
def test_parity_checks_the_recorded_cases(bundle, change):
    assert check(bundle).text.cases > 40
    if change == "tokenizer":
        edit_json(bundle / "tokenizer.json", normalizer={"type": "NFKC"})
    elif change == "template":
        edit_json(bundle / "manifest.json", chat_templates={"default": "{{ messages[0].content }}"})
    else:
        edit_json(bundle / "manifest.json", text={"split_special_tokens": True})
    reseal(bundle)
    report = check(bundle)
    assert (report.passed, report.first_divergence, report.changed_files) == (False, None, ())
    assert report.text.differences[0] in str(report)


@pytest.mark.full
def test_parity_against_a_source_compares_its_tokenizer(exported, source):
    assert "the model's tokenizer" in str(check(exported(), source).text)
    assert check(exported(), source).passed
    saved = json.loads((source / "tokenizer.json").read_text())
    edit_json(source / "tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": "zz"}, "content": "z"})
    assert check(exported(), source).passed
    assert not check(exported(), source, prompts=["fizz"]).passed
    edit_json(source / "tokenizer.json", **saved)
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "a chat" in check(exported(), source).text.differences[0]


@pytest.mark.full
def test_a_tokenizer_that_replaced_the_sources_is_not_held_to_it(source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    edit_json(other / "tokenizer_config.json", split_special_tokens=True)
    report = check(export_model(source, tmp_path / "bundle", "cpu", tokenizer=other), source)
    assert (report.passed, report.text.against) == (True, "the recorded ones")
