"""Replies in each template's form are split into an answer, reasoning and tool calls."""

import itertools
import random
from unittest import mock

import pytest

from tests.reply_chats import TIDE, Chat, each_template, tool
from tests.reply_templates import reply_tokenizer
from twostroke import RequestError, ToolCall
from twostroke.bundle.manifest import TextSettings
from twostroke.text.codec import Codec
from twostroke.text.replies.cursor import Cursor
from twostroke.text.stream import read_all


def random_text(generator):
    return "".join(generator.choices([*"a1 \n\"'\\{}[],:<>/=é北🙂", "null", "</"], k=generator.randrange(9)))


@each_template
def test_a_reply_is_read_back_however_it_is_cut(form):
    chat = Chat(form)
    generator = random.Random(form)
    most_calls = 2 if chat.expected.format.calls.next else 1
    for _ in range(25):
        calls = []
        for _ in range(generator.randint(0, most_calls)):
            places = [{"x": -1.5, "tag": random_text(generator)}, [], None, True]
            arguments = {"port": random_text(generator), "days": 3, "level": "1", "note": None, "places": places}
            calls.append(generator.choice([ToolCall("tide", arguments), ToolCall("tide_now", {})]))
        content = generator.choice(["", f"It{random_text(generator)}."])
        reasoning = generator.choice(["", f"Hm{random_text(generator)}."])
        written = chat.written(content, reasoning, calls)
        shown = [text if text[:2] in written else "" for text in (content, reasoning)]  # a template may drop either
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


@each_template
def test_a_damaged_call_is_never_another_call(form):
    chat = Chat(form, enable_thinking=False)
    call = ToolCall("tide", {"port": "B", "days": 3})
    tokens = chat.tokens(chat.written(calls=[call]))
    for index, token in enumerate(tokens):
        stream = chat.stream()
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
    ("form", "written"),
    [
        ("tagged json", '«<call>»{"name": "tide", "arguments": {}}«</call>»'),
        ("tagged json", " a <think>b</think>"),
        ("tags that are text", '<use=tide>{a "<use=tide>{}</use>"}</use>'),
        ("bare json", 'Say {"name": "tide", "arguments": {}}'),
        ("bare json", '{"name": "Ada", "born": 1815}'),
        ("bare json", '{"type": "wave", "name": "tide", "arguments": {}}'),
        ("bare json", '{"name": "tide"}'),
        ("tagged json", '<call>{"name": "tide", "parameters": {"a": 1}}</call>'),
        ("key and value tokens", "<call>tide<k>days</k><v>many</v></call>"),
        ("key and value tokens", "<call>tide<k>days</k><v>1</v><k>days</k><v>2</v></call>"),
    ],
)
def test_what_only_looks_like_a_call_or_reasoning_is_text(form, written):
    text = written.replace("«", "").replace("»", "")
    assert Chat(form).read(written) == (text, "", [])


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
        ("tagged json", "<think>a«</think>»b<call></think> c\n", "c\n", "a</think>b<call>", None),
        ("tagged json", 'a <call>{"name": "tide", "arguments": {}}</call>b', "a b", "", {}),
        (
            "tags that are text",
            '<use=tide>{"a": "</use><use=tide>{}</use>"}</use>',
            "",
            "",
            {"a": "</use><use=tide>{}</use>"},
        ),
        ("bare json", '<|kind|>{"name": "tide", "arguments": {}}<|done|>', "", "", {}),
        ("bare json", '{"name": "tide", "arguments": {}}\n{"name": "tide_now", "arguments": {}}', "", "", {}),
        ("json list", '<|call|>[{"name": "tide", "arguments": {}}]', "", "", {}),
        ("bare json", '{"type": "function", "name": "tide", "arguments": {"a": 1}}', "", "", {"a": 1}),
        ("tagged json", '<call>{"name":"tide"}</call>', "", "", {}),
        ("tagged json", '<call>{"arguments": {"name": "a"}, "name": "tide"}</call>', "", "", {"name": "a"}),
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
        ("own quotes", "<|call|>do:tide{port:<|q|>«<|q|>»}<|q|>}<|done|>", "", "", {"port": "<|q|>}"}),
        ("python", "<|call|>[tide(port='it\\'s \"', note=None)]<|done|>", "", "", {"port": "it's \"", "note": None}),
    ],
)
def test_what_models_write_besides_their_templates_form(form, written, text, reasoning, arguments):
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
def test_each_character_is_read_only_a_few_times(start, unit):
    chat = Chat("tagged json")
    text = start + unit * (2000 // len(unit))
    reads = itertools.count()

    def peek(cursor, peek=Cursor.peek):
        next(reads)
        return peek(cursor)

    with mock.patch.object(Cursor, "peek", peek):
        read_all(chat.stream(), chat.tokens(text))
    assert 0 < next(reads) < 10 * len(text)


def test_a_call_that_ends_the_reasoning_is_not_counted_as_reasoning():
    chat = Chat("xml")
    stream = chat.stream()
    read_all(stream, chat.tokens("Hm<call><f=tide></f></call>"))
    assert stream.reasoning_tokens == len(chat.tokens("Hm"))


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
