"""Tool calls and reasoning through the model's own API."""

import asyncio
import io
import json

import numpy as np
import pytest

import twostroke
from tests.forced_replies import CALL, NAMED, REPLY, reply_bundle, saying, tide
from tests.reply_chats import QUESTION
from tests.reply_templates import TEMPLATES, reply_tokenizer
from twostroke import RequestError, ToolCall
from twostroke.text.chat import Conversation

CALLS = [ToolCall("tide", {"high": True}), ToolCall("tide", {"high": False})]


def tool(**parameters):
    return {"type": "function", "function": {"name": "moon", "parameters": parameters}}


@pytest.fixture(scope="module")
def path(exported, tmp_path_factory):
    return reply_bundle(exported(), tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="module")
def model(path):
    with twostroke.load(path, threads=1) as model:
        yield model


def joined(events):
    calls = [piece for event in events for piece in event.tool_calls]
    assert [piece.index for piece in calls] == list(range(len(calls)))
    text = "".join(event.text for event in events)
    reasoning = "".join(event.reasoning for event in events)
    return text, reasoning, [ToolCall(piece.name, json.loads(piece.arguments)) for piece in calls]


def parts(result):
    return result.text, result.reasoning, result.tool_calls


def test_a_reply_has_its_parts_streamed_or_not(model):
    keywords = saying(model, REPLY, tools=[tide])
    reply = model.chat(QUESTION, **keywords)
    assert parts(reply) == ("So 🙂", "Hm é.", CALLS)
    assert reply.finish_reason == "stop"
    assert reply.usage.reasoning_tokens == len(model.tokenizer.encode("<think>\nHm é.\n</think>").ids)
    events = list(model.stream_chat(QUESTION, events=True, **keywords))
    assert joined(events) == parts(reply)
    assert events[-1].usage.reasoning_tokens == reply.usage.reasoning_tokens
    assert [event.token_id for event in events if event.tool_calls] == 2 * [model.tokenizer.token_to_id("</call>")]
    assert "".join(model.stream_chat(QUESTION, **keywords)) == "So 🙂"
    assert model.chat([QUESTION, QUESTION], **keywords) == [reply, reply]
    assert model.chat(QUESTION, prompt_lookup_num_tokens=4, **keywords) == reply
    beam = model.chat(QUESTION, num_beams=2, max_new_tokens=len(reply.token_ids), **keywords)
    assert parts(beam) == parts(reply)


def test_a_reply_goes_back_into_the_conversation(model):
    reply = model.chat(QUESTION, **saying(model, REPLY, tools=[tide]))
    ids = model.chat_prompt([*QUESTION, reply.message], tools=[tide], add_generation_prompt=False)
    assert model.tokenizer.decode(ids, skip_special_tokens=False).endswith(REPLY.replace("🙂\n", "🙂"))
    assert len({call["id"] for call in reply.message["tool_calls"]}) == 2


def test_a_plain_prompt_is_not_read_as_a_reply(model):
    processors = saying(model, REPLY, tools=[tide])["logits_processors"]
    result = model.generate(model.chat_prompt(QUESTION, tools=[tide]), max_new_tokens=99, logits_processors=processors)
    assert parts(result) == (REPLY.removesuffix("</s>"), "", [])


def test_one_call_or_none_may_be_asked_for(model):
    one = model.chat(QUESTION, **saying(model, REPLY, tools=[tide], parallel_tool_calls=False))
    assert (one.tool_calls, one.finish_reason) == (CALLS[:1], "stop")
    assert one.token_ids[-1] == model.tokenizer.token_to_id("</call>")
    none = model.chat(QUESTION, **saying(model, REPLY, tools=[tide], tool_choice="none"))
    assert (none.reasoning, none.tool_calls) == ("Hm é.", [])
    assert "<call>" not in none.text


def test_a_call_that_meets_the_length_limit_is_text(model):
    reply = model.chat(QUESTION, max_new_tokens=5, **saying(model, CALL, tools=[tide]))
    assert reply.text == model.tokenizer.decode(reply.token_ids)
    assert reply.tool_calls == []
    assert reply.finish_reason == "length"


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_named_tool_is_called_by_a_model_that_knows_nothing(model, form):
    starts = {"tags that are text": "<use", "channels": " for", "xml": "Hm.</think>"}  # or it might reason for ever
    start = starts.get(form, "")
    thought = "Hm." if form == "xml" else ""
    arguments = {"tools": [tool(), tide], "tool_choice": NAMED, "chat_template": form}
    options = {"logits_processors": saying(model, start, **arguments)["logits_processors"], "stop": "h"}
    options |= {"do_sample": True, "seed": 1, "num_return_sequences": 2}
    options["suppress_tokens"] = [model.tokenizer.token_to_id("<think>")]

    async def stream():
        return [event async for event in model.astream([Conversation(QUESTION, arguments)], events=True, **options)]

    events = asyncio.run(stream())
    for index, reply in enumerate(model.chat(QUESTION, **arguments, **options)):
        assert (reply.text, reply.reasoning, reply.finish_reason) == ("", thought, "stop")
        assert reply.tool_calls in (CALLS[:1], CALLS[1:])
        assert joined([event for event in events if event.index == index]) == parts(reply)


def test_a_schema_applies_to_the_answer_after_the_reasoning(model):
    schema = {"enum": [[1, "a ."]]}
    keywords = saying(model, "Hm.</s></think>\n\n", chat_template="xml")
    keywords["logit_bias"] = {model.tokenizer.token_to_id("x"): 500}  # in place of the end token, which is banned
    assert parts(model.chat(QUESTION, json_schema=schema, **keywords)) == ('[1, "a ."]', "Hm.x", [])
    unthinking = model.chat(QUESTION, json_schema=schema, chat_template="xml", enable_thinking=False)
    assert parts(unthinking) == ('[1, "a ."]', "", [])


@pytest.mark.parametrize(
    ("message", "field", "expected"),
    [
        ({"content": "", "reasoning_content": "Hm"}, "reasoning_content", ("b", " a", [])),
        ({"content": "So"}, True, (" a</think> b", "", [])),
    ],
)
def test_a_continued_message_goes_on_where_it_was(model, message, field, expected):
    messages = [*QUESTION, {"role": "assistant", **message}]
    keywords = saying(model, " a</think> b</s>", messages, continue_final_message=field)
    assert parts(model.chat(messages, **keywords)) == expected


def test_the_command_shows_the_reasoning_apart(path, model, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", io.StringIO("?\n"))
    edited = reply_bundle(path, tmp_path, TEMPLATES["xml"])
    thought = model.chat(QUESTION, chat_template="xml", max_new_tokens=4).reasoning
    assert thought
    assert cli("chat", edited, "--max-new-tokens", 4) == (0, "\n", thought + "\n\n")


def test_the_generate_command_prints_a_chats_calls(path, cli, tmp_path):
    line = {"messages": QUESTION, "tools": [tool()], "tool_choice": {"type": "function", "function": {"name": "moon"}}}
    (tmp_path / "chats.jsonl").write_text(json.dumps(line))
    no_reasoning = ("--suppress-tokens", reply_tokenizer().token_to_id("<think>"))
    _, out, _ = cli("generate", path, "--prompts-file", tmp_path / "chats.jsonl", *no_reasoning)
    assert json.loads(out)["name"] == "moon"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"tool_choice": "any"}, "tool_choice is"),
        ({"tool_choice": {"name": "tide"}}, "tool_choice is"),
        ({"tool_choice": np.array([1, 2])}, "tool_choice is"),
        ({"tool_choice": NAMED, "tools": [tool()]}, "not in tools"),
        ({"tool_choice": "required", "tools": []}, "there are no tools"),
        ({"parallel_tool_calls": 1}, "True or False"),
        ({"tools": [tide, tide]}, "two named tide"),
        ({"tools": [{"function": {"name": "a b"}}]}, "needs a name"),
        ({"tools": [{"function": {"name": "a", "parameters": []}}]}, "must be a JSON schema"),
        ({"tool_choice": "required", "num_beams": 2}, "num_beams=2 cannot be combined with a tool_choice"),
        ({"stop": "a", "num_beams": 2}, "num_beams=2 cannot be combined with stop"),
        ({"json_schema": {}, "chat_template": "bare json"}, "json_schema cannot be combined with tools"),
        ({"json_schema": False, "tools": None}, "json_schema"),
        ({"tool_choice": "required", "tools": [tool(type="array")]}, 'moon.*type "object"'),
        ({"tool_choice": "required", "tools": [tool(properties={"a": {"uniqueItems": True}})]}, "uniqueItems"),
        ({"tool_choice": "required", "tools": [tool(minProperties=1)], "chat_template": "xml"}, "moon.*minProperties"),
        (
            {"tool_choice": "required", "tools": [tool(properties={"a": {"pattern": "b"}})], "chat_template": "xml"},
            "pattern",
        ),
        ({"tool_choice": "required", "tools": [tool(properties={"a": {"$ref": "#"}})], "chat_template": "xml"}, "ref"),
        ({"tool_choice": "required", "tools": [tool(properties={"a>": {}})], "chat_template": "xml"}, "key 'a>'"),
    ],
)
def test_mistakes_are_named(model, keywords, words):
    with pytest.raises(RequestError, match=words):
        model.chat(QUESTION, **{"tools": [tide]} | keywords)
