"""Vast, deep and endless inputs are refused by name, after little work. Work is counted, not timed."""

import json
from functools import reduce
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import twostroke
from tests.families import family, tiny_tokenizer
from tests.helpers import lengths, spying
from tests.test_encoders import MINILM
from twostroke import BundleError, RequestError
from twostroke.bundle.manifest import TextSettings
from twostroke.errors import ContextLengthError
from twostroke.exporter.text_files import load_text_model
from twostroke.text import codec as codec_module
from twostroke.text import template
from twostroke.text.codec import CHUNK, Codec
from twostroke.text.stream import TextStream

USER = [{"role": "user", "content": "Tide?"}]


@pytest.fixture(scope="module")
def model(exported):
    return twostroke.load(exported(), threads=1)


@pytest.fixture(scope="module")
def wordpiece():
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased").backend_tokenizer
    return Codec(tokenizer, TextSettings())


def nested(depth, wrap=lambda inner: [inner], core=1):
    return reduce(lambda inner, _: wrap(inner), range(depth), core)


@pytest.mark.parametrize("unit", ["the fox ", "x", "北", "</s>"])
@pytest.mark.parametrize("call", ["generate", "forward", "chat", "chat_prompt"])
def test_a_vast_text_is_refused_before_it_is_all_tokenized(model, unit, call):
    text = unit * (5_000_000 // len(unit))
    with (
        spying(Codec, "_check_readable") as encode,
        pytest.raises(RequestError, match=r"more than .* tokens, and this model holds 160"),
    ):
        getattr(model, call)([{"role": "user", "content": text}] if "chat" in call else text)
    assert sum(len(each.args[1]) for each in encode.call_args_list) <= (10 if call == "chat_prompt" else 1) * CHUNK


def test_a_vast_chat_is_refused_before_it_is_all_rendered(model):
    messages = [{"role": "user", "content": "the fox " * 100}] * 20_000 + [{"role": "robot", "content": "Hi"}]
    with pytest.raises(RequestError, match="more than 160 tokens"):  # and not the template's "no robots"
        model.chat(messages)


def test_a_chat_that_is_too_long_can_still_be_counted(model):
    assert len(model.chat_prompt([{"role": "user", "content": "x" * 40_000}])) > 40_000


@pytest.mark.parametrize("text", ["a" + " " * 200_000 + "b", "ab" * 100_000])
def test_a_long_text_of_few_tokens_is_not_refused(wordpiece, text):
    assert not wordpiece.surely_exceeds(text, len(wordpiece.encode(text)))


WORDS = st.tuples(st.sampled_from(["tide ", "unaffable ", "北", "  a  "]), st.sampled_from([1, 9, 150, 700, 701, 2000]))


@pytest.mark.full
@given(
    words=st.lists(WORDS, min_size=1, max_size=2),
    limit=st.sampled_from([16, 17]),
    side=st.sampled_from(["left", "right"]),
)
@settings(max_examples=40)
def test_a_long_text_is_cut_as_if_it_had_all_been_tokenized(wordpiece, words, limit, side):
    texts = [f"first {word * count} last" for word, count in words]
    expected = wordpiece._cutter(limit, side).encode(*texts)
    with mock.patch.object(codec_module, "CHUNK", 512):
        found, offsets = wordpiece.encode_truncated(texts, limit, side)
    assert (found.ids, found.type_ids, offsets) == (expected.ids, expected.type_ids, expected.offsets)


def test_a_pair_of_dense_texts_is_not_cut_into_a_square_of_pieces(wordpiece):
    encoding, _ = wordpiece.encode_truncated(["你好" * 2000, "世界" * 2000], 256, "right")
    assert len(encoding) == 256
    assert len(encoding.overflowing) < 50


def test_a_long_text_is_tokenized_by_the_call_that_lets_other_threads_run():
    tokenizer = mock.Mock(wraps=Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str()))
    assert Codec(tokenizer, TextSettings()).encode("x" * 5000).ids == tiny_tokenizer()("x" * 5000).input_ids
    assert not tokenizer.encode.called


@pytest.mark.parametrize(
    "prompt",
    [range(10**12), np.broadcast_to(1, 10**12), nested(100_000), [[]], [10**5000], [[1], None], np.array(3)],
    ids=lambda _: "",
)
def test_a_vast_or_deep_prompt_is_refused(model, prompt):
    with pytest.raises(RequestError):
        model.generate(prompt)


def endless():
    schema = {"type": "array"}
    schema["items"] = schema
    return schema


def arrays(depth):
    return nested(depth, lambda inner: {"type": "array", "items": inner, "minItems": 1, "maxItems": 1}, {"const": 1})


def listed_references(count, index):
    """A chain through the items of a list, whose places a pointer may spell in several ways."""
    chain = [{"type": "array", "items": {"$ref": f"#/$defs/all/anyOf/{index(i + 1)}"}} for i in range(count)]
    return {"$ref": "#/$defs/all/anyOf/0", "$defs": {"all": {"anyOf": [*chain, {"type": "null"}]}}}


def references(count, last=None, name="#/$defs/n{}".format):
    chain = {f"n{i}": {"type": "array", "items": {"$ref": name(i + 1)}} for i in range(count)}
    definitions = chain | {f"n{count}": last or {"type": "null"}}
    return {"$ref": name(0), "$defs": {key: each | {"$anchor": key} for key, each in definitions.items()}}


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": arrays(121)},
        {"json_schema": arrays(100_000)},
        {"json_schema": "[" * 100_000},
        {"json_schema": endless()},
        {"json_schema": nested(60, lambda inner: {"anyOf": [inner, inner]}, {})},
        {"json_schema": references(300)},
        {"json_schema": references(10_000)},
        {"json_schema": references(10_000, last={"type": "array", "items": {"$ref": "#/$defs/n0"}})},
        {"json_schema": references(10_000, name="#n{}".format)},
        {"json_schema": listed_references(400, "+{:012}".format)},
        {"json_schema": listed_references(400, lambda place: "0" * 5000 + str(place))},
        {"stop": nested(100_000)},
        {"typical_p": nested(100_000), "do_sample": True},
    ],
)
def test_a_vast_or_deep_option_is_refused(model, options):
    with pytest.raises(RequestError, match=next(iter(options))):
        model.generate("the", **options)


def test_a_schema_may_be_deeper_than_any_that_is_used(model):
    assert json.loads(model.generate([1], json_schema=arrays(70)).text) == nested(70)
    assert model.generate([1], json_schema=arrays(119), max_new_tokens=2).text.startswith("[")


def test_a_schema_may_have_many_definitions_long_chains_and_cycles(model):
    wide = {f"n{i}": {"type": "array", "items": {"$ref": "#/$defs/leaf"}} for i in range(700)}
    items = [{"$ref": f"#/$defs/{name}"} for name in wide]
    wide = {"type": "array", "prefixItems": items, "$defs": wide | {"leaf": {"type": "null"}}}
    for schema in wide, references(298), references(100, last={"type": "array", "items": {"$ref": "#"}}):
        assert model.generate([1], json_schema=schema, max_new_tokens=1).text.startswith("[")


def test_a_deep_message_or_file_is_refused(model, bundle):
    with pytest.raises(RequestError, match="nested too deeply"):
        model.chat([{"role": "tool", "content": endless()}])
    with pytest.raises(RequestError, match="too long"):
        model.chat(USER * 100_000)
    (bundle / "generation_config.json").write_text('{"a":' * 100_000)
    with pytest.raises(BundleError, match="generation_config"):
        twostroke.load(bundle)


def doubling(start, twice):
    loop = "{% for _ in range(99) %}{% set n.x = " + twice + " %}{% endfor %}"
    return "{% set n = namespace(x=" + start + ") %}" + loop + "{{ n.x }}"


SPIN = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        SPIN,
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n - 1), f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set x %}{% for a in range(99999) %}" + "x" * 10_000 + "{% endfor %}{% endset %}",
        "{{ 'a' * 10**11 }}",
        "{{ [1] * 10**11 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10**11) }}",
        "{{ 'a'.ljust(10**11) }}",
        "{{ '%99999999999s' % 'a' }}",
        "{{ '{:99999999999}'.format('a') }}",
        "{{ ('a' * 10**6).replace('a', 'b' * 10**6) }}",
        "{{ messages | tojson(indent=10**11) }}",
        doubling("'a'", "n.x ~ n.x"),
        doubling("'a'", "n.x + n.x"),
        doubling("'a'", "[n.x, n.x]"),
        doubling("3", "n.x * n.x"),
        "{{ 1 }}" * 50_000,
    ],
    ids=lambda source: source[:60],
)
def test_a_template_cannot_take_much_time_or_memory(model, monkeypatch, source):
    monkeypatch.setattr(template, "SECONDS", 0.2)
    with pytest.raises(RequestError, match="limit"):
        model.chat_prompt(USER, chat_template=source)


@pytest.mark.parametrize(
    "source", ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{{ " + "(" * 9999 + " }}"], ids=len
)
def test_a_template_that_recurses_is_refused(model, source):
    with pytest.raises(RequestError, match="template failed"):
        model.chat_prompt(USER, chat_template=source)


def test_export_does_not_hand_transformers_an_endless_template(monkeypatch):
    monkeypatch.setattr(template, "SECONDS", 0.2)
    monkeypatch.setattr(tiny_tokenizer(), "chat_template", SPIN)
    cases = load_text_model(family("llama"), family("llama"), tiny_tokenizer()).cases
    assert {type(case).__name__ for case in cases} == {"EncodeCase", "DecodeCase"}


def test_beams_read_each_token_once_for_stop_strings(model):
    with spying(TextStream, "push") as push:
        model.generate("the", num_beams=2, stop="never said", **lengths(100))
    assert push.call_count <= (4 + 1) * 100  # the candidates, and the result


def test_an_encoder_takes_a_vast_text_only_if_it_truncates(exported):
    encoder = twostroke.load(exported(MINILM), threads=1)
    text = "The tide is high. " * 1_000_000
    with spying(Codec, "_check_readable") as read:
        np.testing.assert_array_equal(encoder.embed(text), encoder.embed(text[:2000]))
        assert len(encoder.encode([("When?", text)]).token_ids[0]) == 256
        with pytest.raises(RequestError, match="more than 512 tokens"):
            encoder.encode([text], truncate=False)
    assert sum(len(each.args[1]) for each in read.call_args_list) < 10 * CHUNK
    with pytest.raises(RequestError, match="1,000,000,000,000 tokens"):
        encoder.encode([range(10**12)])
    for method in encoder.encode, encoder.embed:
        with pytest.raises(ContextLengthError, match="input 2 of 2"):
            method([[1], range(10**12)])
