"""A reply that is kept to a grammar is a call or an answer that fits its schema."""

import json
from functools import cache
from typing import Annotated, Literal

import msgspec
import numpy as np
import pytest

from tests.reply_chats import TOOLS, Chat, each_template, tool
from tests.reply_templates import END, piece_tokenizer
from twostroke import RequestError, ToolCall
from twostroke.bundle.manifest import TextSettings
from twostroke.runtime.json_schema import JsonCompiler
from twostroke.text.codec import Codec
from twostroke.text.replies.grammar import reply_grammar
from twostroke.text.stream import read_all


class Closed(msgspec.Struct, forbid_unknown_fields=True):
    """With the classes below, the schema TIDE for a validator that is not llguidance."""


class Place(Closed):
    x: int
    tag: Literal["a", "b"] = "a"


class Tide(Closed):
    port: Annotated[str, msgspec.Meta(min_length=1, max_length=12)]
    days: Annotated[int, msgspec.Meta(ge=1, le=9)] = 1
    note: str | None = None
    level: Literal["1", 2, "high"] = 2
    size: Annotated[str, msgspec.Meta(max_length=2)] | Annotated[int, msgspec.Meta(ge=100)] = 100
    places: tuple[Place, ...] = ()


@cache
def compiler_of(codec, markers):
    return JsonCompiler(codec, codec.tokenizer.get_vocab_size(), markers)


def constrained(chat, answer=None):
    """A stream of the chat's reply, and the document that keeps it to its grammar."""
    grammar = reply_grammar(chat.expected, answer, [END])
    markers = frozenset(chat.expected.format.marks.of_token)
    document = compiler_of(chat.codec, markers).follow(grammar, [END], "it")
    return chat.stream(document=document), document


def random_reply(chat, seed, answer=None):
    """A walk through the grammar, which leans to the tokens that close things."""
    stream, document = constrained(chat, answer)
    weights = np.ones(chat.codec.tokenizer.get_vocab_size())
    weights[list(chat.codec.added_tokens)] = 30
    weights[chat.tokens('«"»«]»«}»«,»«<»«/»«>»«\n»«1»«[»')] = 20
    closers = [chat.tokens(text) for text in ("\n</p>", "[/MUSE]", "</<|args|>>", " for=fn.", "<p=")]
    generator = np.random.default_rng(seed)
    text = ""
    planned = []
    while not stream.stopped:
        chances = weights * document.allowed_tokens()[: len(weights)]
        if not planned and generator.random() < 0.3:
            planned = list(closers[generator.integers(len(closers))])
        if not planned or not chances[planned[0]]:
            planned = [int(generator.choice(len(weights), p=chances / chances.sum()))]
        text += stream.push(planned.pop(0), last=False)
    return text, stream.tool_calls


@each_template
def test_whatever_the_grammar_allows_is_a_call_that_fits(form):
    chat = Chat(form, tool_choice="required", tools=TOOLS[:1])
    keys = set()
    for seed in range(10):
        text, calls = random_reply(chat, seed)
        assert not text
        assert calls
        for call in calls:
            msgspec.convert(call.arguments, Tide)
            keys.update(call.arguments)
    assert len(keys) > 2


@each_template
def test_the_grammar_allows_what_the_template_writes(form):
    chat = Chat(form, tool_choice="required")
    arguments = {"port": 'a "<é>\n', "note": None, "level": 2, "size": 100, "places": [{"x": 1, "tag": "a"}, {"x": 2}]}
    calls = [ToolCall("tide", arguments)]
    if chat.expected.format.calls.next:
        calls.append(ToolCall("tide_now", {}))
    stream, _ = constrained(chat)
    for token in chat.tokens(chat.written("", "Hm < 2.", calls)):
        if not stream.stopped:
            stream.push(token, last=False)
    assert stream.stopped
    assert stream.tool_calls == calls


@pytest.mark.parametrize(
    ("form", "written"),
    [("key and value tokens", "<call>tide<k>a</k><v>True</v></call>"), ("python", "<|call|>[tide(a=True)")],
)
def test_the_grammar_allows_pythons_words_where_arguments_are_not_json(form, written):
    chat = Chat(form, tool_choice="required", tools=[tool("tide", {"properties": {"a": {"type": "boolean"}}})])
    stream, _ = constrained(chat)
    read_all(stream, chat.tokens(written))
    assert stream.tool_calls == [ToolCall("tide", {"a": True})]


def test_the_grammar_of_a_wide_schema_that_holds_itself_is_bounded():
    def enforce(width):
        node = {"type": "object", "properties": {f"k{index}": {"$ref": "#/$defs/node"} for index in range(width)}}
        return Chat("own quotes", tool_choice="required", tools=[tool("tide", node | {"$defs": {"node": node}})])

    _, document = constrained(enforce(20))
    assert document.allowed_tokens().any()
    with pytest.raises(RequestError, match="128 properties at most"):
        constrained(enforce(129))


@pytest.mark.parametrize("form", ["json list", "own quotes", "key and value tokens"])
def test_a_sentencepiece_tokenizer_keeps_the_spaces_of_arguments(form):
    chat = Chat(form, Codec(piece_tokenizer(), TextSettings()), tool_choice="required", tools=TOOLS[:1])
    call = ToolCall("tide", {"port": " a  é北 "})
    stream = chat.stream()
    assert (read_all(stream, chat.tokens(chat.written(calls=[call]))), stream.tool_calls) == ("", [call])
    for seed in range(4):
        text, calls = random_reply(chat, seed)
        assert not text
        msgspec.convert(calls[0].arguments, Tide)


@pytest.mark.parametrize("form", ["tagged json", "tags that are text", "channels", "xml"])
def test_with_a_schema_and_tools_a_reply_is_a_call_or_a_fitting_answer(form):
    chat = Chat(form, is_json=True)
    replies = [random_reply(chat, seed, {"enum": ["<use=tide>{}</use> .", 4]}) for seed in range(20)]
    assert {text for text, _ in replies} <= {"", json.dumps("<use=tide>{}</use> ."), "4"}
    assert all(bool(text) != bool(calls) for text, calls in replies)
    assert {bool(text) for text, _ in replies} == {True, False}
