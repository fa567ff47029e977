"""Replies in each template's form, read without a model."""

import json
import random
import time
import timeit
from datetime import datetime
from functools import cache
from typing import Annotated, Literal

import msgspec
import numpy as np
import pytest

from tests.reply_templates import (
    END,
    NAMED_JSON,
    OPEN_THINK,
    TEMPLATES,
    THINK,
    each_argument,
    each_call,
    piece_tokenizer,
    reply_tokenizer,
    template,
)
from twostroke import RequestError, ToolCall
from twostroke.bundle.manifest import TextSettings
from twostroke.runtime.json_schema import JsonCompiler, json_rule
from twostroke.runtime.replies import expected_reply
from twostroke.text.chat import ChatEncoder, Conversation
from twostroke.text.codec import Codec
from twostroke.text.replies.grammar import reply_grammar
from twostroke.text.replies.stream import ReplyStream
from twostroke.text.stream import read_all
from twostroke.text.template import compiled

QUESTION = [{"role": "user", "content": "?"}]
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}, "tag": {"enum": ["a", "b"]}}, "required": ["x"]}
TIDE = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "port": {"type": "string", "minLength": 1, "maxLength": 12},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"enum": ["1", 2, "high"]},
        "size": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 100}]},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}},
    },
    "required": ["port"],
    "$defs": {"place": PLACE | {"additionalProperties": False}},
}
each_template = pytest.mark.parametrize("form", TEMPLATES)


class Closed(msgspec.Struct, forbid_unknown_fields=True):
    """With the classes below, the same schemas for a validator that is not llguidance."""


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


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


TOOLS = [tool("tide", TIDE), tool("tide_now")]


class Chat:
    def __init__(self, source, codec=None, **arguments):
        self.source = TEMPLATES.get(source, source)
        self.codec = codec or plain_codec()
        self.arguments = {"tools": TOOLS} | arguments
        encoder = encoder_of(self.source, self.codec)
        self.prompt = encoder.encode(Conversation(QUESTION, self.arguments))
        is_json = self.arguments.pop("is_json", False)
        self.expected = expected_reply(
            Conversation(QUESTION, self.arguments), encoder, self.codec, self.prompt, is_json
        )

    def written(self, content="", reasoning="", calls=()):
        """A reply, as the template itself writes it after the prompt."""
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning, "thinking": reasoning}
        message["tool_calls"] = [{"id": "abc123xyz", "function": vars(call)} for call in calls]
        text = "".join(
            compiled(self.source).render({"messages": [*QUESTION, message], **self.arguments}, datetime.now())
        )
        return text.removeprefix(self.codec.decode(self.prompt))

    def tokens(self, text):
        """What is between « and » is spelled in ordinary tokens."""
        pieces = text.replace("»", "«").split("«")
        tokens = []
        for index, piece in enumerate(pieces):
            tokens += self.codec.encode_as_text(piece) if index % 2 else self.codec.encode(piece).ids
        return tokens

    def read(self, text, **options):
        """The same from the usual tokens, and from a token for each byte."""
        usual = self.tokens(text)
        by_byte = []
        for token in usual:
            spelling = self.codec.tokenizer.id_to_token(token)
            by_byte += [token] if token in self.codec.added_tokens else map(self.codec.tokenizer.token_to_id, spelling)
        found = []
        for tokens in usual, by_byte:
            stream = ReplyStream(self.expected, self.codec, self.prompt, **options)
            answer = ""
            for count, token in enumerate(tokens, 1):
                answer += "" if stream.stopped else stream.push(token, count == len(tokens))
            found.append((answer, "".join(stream.reasoning), stream.tool_calls))
        assert found[0] == found[1]
        return found[0]

    def constrained(self, answer=None):
        grammar = reply_grammar(self.expected, answer, [END], json_rule)
        markers = frozenset(self.expected.format.marks.of_token)
        document = compiler_of(self.codec, markers).follow(grammar, [END], "it")
        return ReplyStream(self.expected, self.codec, self.prompt, document=document), document

    def random_reply(self, seed, answer=None):
        """A walk through the grammar, which leans to the tokens that close things."""
        stream, document = self.constrained(answer)
        weights = np.ones(self.codec.tokenizer.get_vocab_size())
        weights[list(self.codec.added_tokens)] = 30
        weights[self.tokens('«"»«]»«}»«,»«<»«/»«>»«\n»«1»«[»')] = 20
        closers = [self.tokens(text) for text in ("\n</p>", "[/MUSE]", "</<|args|>>", " for=fn.", "<p=")]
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


@cache
def plain_codec():
    return Codec(reply_tokenizer(), TextSettings())


@cache
def encoder_of(source, codec):
    return ChatEncoder(codec, {"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})


@cache
def compiler_of(codec, markers):
    return JsonCompiler(codec, codec.tokenizer.get_vocab_size(), markers)


def random_text(generator):
    return "".join(generator.choices([*"a1 \n\"'\\{}[],:<>/=é北🙂", "null", "</"], k=generator.randrange(9)))


@each_template
def test_a_reply_is_read_back_however_it_is_cut(form):
    chat = Chat(form)
    generator = random.Random(form)
    for _ in range(25):
        calls = []
        for _ in range(generator.randrange(3 if chat.expected.format.calls.next else 2)):
            places = [{"x": -1.5, "tag": random_text(generator)}, [], None, True]
            arguments = {"port": random_text(generator), "days": 3, "level": "1", "note": None, "places": places}
            calls.append(generator.choice([ToolCall("tide", arguments), ToolCall("tide_now", {})]))
        content = generator.choice(["", f"It{random_text(generator)}."])
        reasoning = generator.choice(["", f"Hm{random_text(generator)}."])
        written = chat.written(content, reasoning, calls)
        shown = [text if text[:2] in written else "" for text in (content, reasoning)]
        assert chat.read(written) == (*shown, calls), written


@each_template
def test_a_call_that_is_cut_short_or_not_offered_is_text(form):
    chat = Chat(form, enable_thinking=False)
    as_generated = chat.codec.tokenizer.decode
    unknown = chat.written(calls=[ToolCall("tides", {"port": "Brest"})])
    assert chat.read(unknown) == (as_generated(chat.tokens(unknown)), "", [])
    whole = chat.written(calls=[ToolCall("tide", {"port": "Brest"})])
    cut = whole[: whole.index("Brest") + 3]
    assert chat.read(cut) == (as_generated(chat.tokens(cut)), "", [])


def strict(parameters):
    return [{"type": "function", "function": {"name": "tide", "parameters": parameters, "strict": True}}]


@each_template
def test_a_call_that_does_not_fit_a_strict_tool_is_text(form):
    chat = Chat(form, enable_thinking=False, tools=strict(TIDE | {"additionalProperties": False}))
    lenient = Chat(form, enable_thinking=False)
    fitting = ToolCall("tide", {"port": 'é"\n\x7f🙂', "places": [{"x": 1, "tag": "a"}], "days": 3.0})
    assert chat.read(chat.written(calls=[fitting])) == ("", "", [fitting])
    for arguments in {}, {"port": "B", "days": 10}, {"port": "B", "z": 1}, {"port": "B", "places": [{"tag": "a"}]}:
        call = ToolCall("tide", arguments)
        written = chat.written(calls=[call])
        assert chat.read(written) == (chat.codec.tokenizer.decode(chat.tokens(written)), "", [])
        assert lenient.read(written) == ("", "", [call])


def test_a_strict_tool_takes_a_number_however_it_is_spelled():
    chat = Chat("tagged json", tools=strict({"properties": {"a": {"type": "number", "minimum": 0}}}))
    assert chat.read('<call>{"name": "tide", "arguments": {"a": 1e-7}}</call>')[2] == [ToolCall("tide", {"a": 1e-7})]


def test_a_strict_tool_whose_schema_cannot_be_checked_is_refused():
    with pytest.raises(RequestError, match=r"tide is strict.*uniqueItems"):
        Chat("tagged json", tools=strict({"properties": {"a": {"uniqueItems": True}}}))


@each_template
def test_a_damaged_call_is_never_another_call(form):
    chat = Chat(form, enable_thinking=False)
    call = ToolCall("tide", {"port": "B", "days": 3})
    tokens = chat.tokens(chat.written(calls=[call]))
    for index, token in enumerate(tokens):
        stream = ReplyStream(chat.expected, chat.codec, chat.prompt)
        text = read_all(stream, tokens[:index] + tokens[index + 1 :])
        is_data = any(character.isalnum() for character in chat.codec.tokenizer.decode([token]))
        if stream.tool_calls:
            assert stream.tool_calls == [call] or (is_data and token not in chat.codec.added_tokens)
        else:
            assert "tide" in text or is_data


@pytest.mark.parametrize(
    "arguments",
    [
        "[1]",
        "{'a': 1}",
        '{"a": 1,}',
        '{"a": NaN}',
        '{"a": 1e999}',
        '{"a": "\\ud800"}',
        '{"a": 1]',
        "{a: 1}",
        '"{}"',
        '{"a":' + "[" * 2000,
    ],
    ids=lambda text: text[:16],
)
def test_arguments_that_are_no_json_object_are_text_and_the_next_call_is_read(arguments):
    bad = f'<call>{{"name": "tide", "arguments": {arguments}}}</call>'
    good = '<call>{"name":"tide_now","arguments":{ }}</call>'
    assert Chat("tagged json").read(bad + "\n" + good) == (bad, "", [ToolCall("tide_now", {})])


@pytest.mark.parametrize(
    ("form", "written", "text", "reasoning", "arguments"),
    [
        (
            "tagged json",
            '<call>{"name": "tide", "arguments": {"a": "«</call>»<call>"}}</call>',
            "",
            "",
            {"a": "</call><call>"},
        ),
        ("tagged json", '«<call>»{"name": "tide", "arguments": {}}«</call>»', None, "", None),
        ("tagged json", "<think>a«</think>»b<call></think> c\n", "c\n", "a</think>b<call>", None),
        ("tagged json", " a <think>b</think>", None, "", None),
        ("tagged json", 'a <call>{"name": "tide", "arguments": {}}</call>b', "a b", "", {}),
        (
            "tags that are text",
            '<use=tide>{"a": "</use><use=tide>{}</use>"}</use>',
            "",
            "",
            {"a": "</use><use=tide>{}</use>"},
        ),
        ("tags that are text", '<use=tide>{a "<use=tide>{}</use>"}</use>', None, "", None),
        ("bare json", 'Say {"name": "tide", "arguments": {}}', None, "", None),
        ("bare json", '{"name": "Ada", "born": 1815}', None, "", None),
        ("bare json", '<|kind|>{"name": "tide", "arguments": {}}<|done|>', "", "", {}),
        ("bare json", '{"name": "tide", "arguments": {}}\n{"name": "tide_now", "arguments": {}}', "", "", {}),
        ("json list", '<|call|>[{"name": "tide", "arguments": {}}]', "", "", {}),
        ("bare json", '{"type": "function", "name": "tide", "arguments": {"a": 1}}', "", "", {"a": 1}),
        ("bare json", '{"type": "wave", "name": "tide", "arguments": {}}', None, "", None),
        ("bare json", '{"name": "tide"}', None, "", None),
        ("tagged json", '<call>{"name":"tide"}</call>', "", "", {}),
        ("tagged json", '<call>{"arguments": {"name": "a"}, "name": "tide"}</call>', "", "", {"name": "a"}),
        ("tagged json", '<call>{"name": "tide", "parameters": {"a": 1}}</call>', None, "", None),
        ("json list", '<|call|>[{"id": "a", "arguments": {}, "name": "tide"}]', "", "", {}),
        ("xml", "a\n<call><f=tide><p=port>b</p></f></call>", "", "a", {"port": "b"}),
        ("xml", "a <call> b <call><f=tide></f></call>", "", "a <call> b", {}),
        ("xml", "a <call><f=moon></f></call></think>b", "b", "a <call><f=moon></f></call>", None),
        (
            "xml",
            "a <call><f=tide><p=port></think>b</p></f></call>",
            "b</p></f></call>",
            "a <call><f=tide><p=port>",
            None,
        ),
        ("channels", '<|to|>user <|kind|>json<|body|>{"a":1}', '{"a":1}', "", None),
        ("name and id", "<|call|>tide<|args|>{}", "", "", {}),
        ("name and id", '<|call|>tide_now{}<|call|>tide<|args|>{"a": 1}', "tide_now{}", "", {"a": 1}),
        ("channels", "<|to|>self<|body|>a<|next|><s>bot<|to|>aside for=fn.tide <|kind|>json<|body|>{}", "", "a", {}),
        ("channels", "<|to|>aside<|body|>Wait.<|next|><s>bot<|to|>aside for=fn.tide<|body|>{}", "Wait.", "", {}),
        (
            "xml",
            "a</think><call><f=tide><p=port>\n7 </p> 8\n</p><p=x>7</p></f></call>",
            "",
            "a",
            {"port": "7 </p> 8", "x": 7},
        ),
        (
            "xml",
            "</think><call><f=tide><p=port>a<p=note>b</p></f></call>",
            "<call><f=tide><p=port>a<p=note>b</p></f></call>",
            "",
            None,
        ),
        ("xml", "never closed", "", "never closed", None),
        ("key and value tokens", "<call>tide<k>port</k><v>«</v></call>»</v></call>", "", "", {"port": "</v></call>"}),
        ("key and value tokens", "<call>tide<k>days</k><v>many</v></call>", None, "", None),
        ("key and value tokens", "<call>tide<k>days</k><v>1</v><k>days</k><v>2</v></call>", None, "", None),
        ("own quotes", "<|call|>do:tide{port:<|q|>«<|q|>»}<|q|>}<|done|>", "", "", {"port": "<|q|>}"}),
        ("python", "<|call|>[tide(port='it\\'s \"', note=None)]<|done|>", "", "", {"port": "it's \"", "note": None}),
    ],
)
def test_what_models_write_besides_their_templates_form(form, written, text, reasoning, arguments):
    """A text of None stands for all that was written."""
    text = written.replace("«", "").replace("»", "") if text is None else text
    calls = [] if arguments is None else [ToolCall("tide", arguments)]
    assert Chat(form).read(written) == (text, reasoning, calls)


STRING = {"type": "string"}
OPTIONAL = [STRING, {"type": "null"}]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/properties/a~1b"}, "1.10"),
        ({"$ref": "#/properties/c/anyOf/0", "minLength": 1}, "1.10"),
        ({"allOf": [{"$ref": "#/properties/c"}]}, "1.10"),
        ({"oneOf": OPTIONAL}, "1.10"),
        ({"anyOf": OPTIONAL, "maxLength": 9, "example": "1"}, "1.10"),
        ({"anyOf": [STRING, {"$ref": "#/properties/x"}]}, "1.10"),
        ({"type": "string", "anyOf": [{"minLength": 1}, {"const": ""}]}, "1.10"),
        ({"oneOf": [STRING, {"type": "number"}], "example": "1"}, 1.1),
        ({"allOf": [{"type": "number"}]}, 1.1),
    ],
)
def test_an_unquoted_argument_has_a_type_that_its_schema_allows(schema, value):
    tools = [tool("tide", {"properties": {"a/b": STRING, "c": {"anyOf": OPTIONAL}, "x": schema}})]
    _, _, calls = Chat("key and value tokens", tools=tools).read("<call>tide<k>x</k><v>1.10</v></call>")
    assert calls == [ToolCall("tide", {"x": value})]


def test_stop_strings_and_the_clean_up_of_spaces_are_for_the_answer_alone():
    chat = Chat("tagged json", Codec(reply_tokenizer(), TextSettings(clean_up_spaces=True)))
    call = ToolCall("tide", {"port": "x ."})
    written = chat.written("So .", "x .", [call])
    assert chat.read(written, stop_strings=["x"]) == ("So.", "x .", [call])
    assert chat.read(written, stop_strings=["o"]) == ("S", "x .", [])
    assert chat.read("<think>a<|kind|></think>b<|kind|>c", stop_strings=["<|kind|>"]) == ("b", "a", [])


@pytest.mark.parametrize("unit", [" ", "<call>", '<call>{"name": "tide", "arguments": {"a": "', "<"])
@pytest.mark.parametrize("start", ["a", "<think>"])
def test_time_is_linear_in_the_reply(start, unit):
    chat = Chat("tagged json")
    seconds = []
    for count in 300, 2400:
        tokens = chat.tokens(start + unit * (count // len(chat.tokens(unit))))
        streams = [ReplyStream(chat.expected, chat.codec, chat.prompt) for _ in range(3)]
        timer = timeit.Timer(lambda: read_all(streams.pop(), tokens), timer=time.thread_time)  # noqa: B023
        seconds.append(min(timer.repeat(3, number=1)))
    assert seconds[1] < 24 * seconds[0]


def test_a_call_that_ends_the_reasoning_is_not_counted_as_reasoning():
    chat = Chat("xml")
    stream = ReplyStream(chat.expected, chat.codec, chat.prompt)
    read_all(stream, chat.tokens("Hm<call><f=tide></f></call>"))
    assert stream.reasoning_tokens == len(chat.tokens("Hm"))


@each_template
def test_whatever_the_grammar_allows_is_a_call_that_fits(form):
    chat = Chat(form, tool_choice="required", tools=TOOLS[:1])
    keys = set()
    for seed in range(10):
        text, calls = chat.random_reply(seed)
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
    calls = [ToolCall("tide", arguments), ToolCall("tide_now", {})][: 2 if chat.expected.format.calls.next else 1]
    stream, _ = chat.constrained()
    for token in chat.tokens(chat.written("", "Hm < 2.", calls)):
        if not stream.stopped:
            stream.push(token, last=False)
    assert (stream.stopped, stream.tool_calls) == (True, calls)


@pytest.mark.parametrize(
    ("form", "written"),
    [("key and value tokens", "<call>tide<k>a</k><v>True</v></call>"), ("python", "<|call|>[tide(a=True)")],
)
def test_the_grammar_allows_pythons_words_where_arguments_are_not_json(form, written):
    chat = Chat(form, tool_choice="required", tools=[tool("tide", {"properties": {"a": {"type": "boolean"}}})])
    stream, _ = chat.constrained()
    read_all(stream, chat.tokens(written))
    assert stream.tool_calls == [ToolCall("tide", {"a": True})]


def test_the_grammar_of_a_wide_schema_that_holds_itself_is_bounded():
    def enforce(width):
        node = {"type": "object", "properties": {f"k{index}": {"$ref": "#/$defs/node"} for index in range(width)}}
        return Chat("own quotes", tool_choice="required", tools=[tool("tide", node | {"$defs": {"node": node}})])

    assert enforce(20).constrained()[1].allowed_tokens().any()
    with pytest.raises(RequestError, match="128 properties at most"):
        enforce(129).constrained()


@pytest.mark.parametrize("form", ["json list", "own quotes", "key and value tokens"])
def test_a_sentencepiece_tokenizer_keeps_the_spaces_of_arguments(form):
    chat = Chat(form, Codec(piece_tokenizer(), TextSettings()), tool_choice="required", tools=TOOLS[:1])
    call = ToolCall("tide", {"port": " a  é北 "})
    stream = ReplyStream(chat.expected, chat.codec, chat.prompt)
    assert (read_all(stream, chat.tokens(chat.written(calls=[call]))), stream.tool_calls) == ("", [call])
    for seed in range(4):
        text, calls = chat.random_reply(seed)
        assert not text
        msgspec.convert(calls[0].arguments, Tide)


@pytest.mark.parametrize("form", ["tagged json", "tags that are text", "channels", "xml"])
def test_with_a_schema_and_tools_a_reply_is_a_call_or_a_fitting_answer(form):
    chat = Chat(form, is_json=True)
    replies = [chat.random_reply(seed, {"enum": ["<use=tide>{}</use> .", 4]}) for seed in range(20)]
    assert {text for text, _ in replies} <= {"", json.dumps("<use=tide>{}</use> ."), "4"}
    assert all(bool(text) != bool(calls) for text, calls in replies)
    assert {bool(text) for text, _ in replies} == {True, False}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ messages[-1].content }}", "does not show tools"),
        (template("{{ m.content }}"), "does not show the assistant's tool calls"),
        (template(each_call("{{ raise_exception('no calls') }}")), "fails on a tool call.*no calls"),
        (template(each_call("<call>{{ f.name }}</call>")), "cannot be read back"),
        (template(each_call("<call>{{ f.name }}(" + each_argument("{{ key }}='{{ value }}'", ",") + ")")), "read back"),
        (
            template(each_call("<call>" + NAMED_JSON.replace("tojson", "tojson | lower | replace('é', 'e')") + "}")),
            "exactly",
        ),
        (template("{{ m.content }}" + each_call("</s>call " + NAMED_JSON + "}")), "as the reply to its own prompt"),
    ],
)
def test_a_template_whose_calls_cannot_be_read_refuses_tools(source, words):
    with pytest.raises(RequestError, match=f"tools cannot be used.*{words}"):
        Chat(source)
    assert Chat(source, tool_choice="none").expected is None


@pytest.mark.parametrize(
    "source",
    [
        template("{{ m.content.split('</think>')[-1] }}", "<think>\n"),
        template("{{ m.content }}", "{% if enable_thinking is false %}<think>\n\n</think>{% endif %}"),
        template(
            "{% for part in m.content if part.type == 'thinking' %}<think>{{ part.thinking }}</think>{% endfor %}"
            "{{ m.content if m.content is string else m.content[-1].text }}"
        ),
    ],
)
def test_reasoning_is_found_where_a_template_does_not_write_it_back(source):
    chat = Chat(source, tools=None)
    opener = "" if source.endswith("{{ '\\n' }}{% endif %}") else "<think>"
    assert chat.read(opener + "Hm.</think>Yes.") == ("Yes.", "Hm.", [])


@pytest.mark.parametrize(
    ("prompt", "is_off"),
    [
        (OPEN_THINK, True),
        ("<think></think>", True),
        ("{{ 'Be quick.' if enable_thinking is false }}", True),
        ("{{ 'Be quick.' if reasoning_effort == 'none' }}", True),
        ("", False),
        ("{{ enable_thinking }}<think>", False),
        ("Effort: {{ reasoning_effort }}.", False),
    ],
)
def test_no_effort_is_refused_where_reasoning_cannot_be_turned_off(prompt, is_off):
    source = template(THINK + "{{ m.content }}", prompt)
    arguments = {"tools": None, "reasoning_effort": "none", "enable_thinking": False}
    assert Chat(template("{{ m.content }}"), **arguments).expected is None  # it never reasons
    if is_off:
        assert Chat(source, **arguments).read("Yes.") == ("Yes.", "", [])
    else:
        with pytest.raises(RequestError, match='reasoning_effort="none" cannot be honoured'):
            Chat(source, **arguments)
