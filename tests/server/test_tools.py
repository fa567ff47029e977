"""Tool calls and reasoning over HTTP, from a model whose tokens are forced."""

import json

import openai
import pytest

from tests.forced_replies import NAMED, REPLY, reply_bundle, saying, tide
from tests.reply_chats import QUESTION
from tests.reply_templates import TEMPLATES
from tests.server.running import serving
from twostroke.text.tools import describe

TOOLS = [describe(tide)]
FLAT_TOOLS = [{"type": "function", "strict": False, **TOOLS[0]["function"]}]
ARGUMENTS = [{"high": True}, {"high": False}]


@pytest.fixture(scope="module")
def server(exported, tmp_path_factory):
    with serving(reply_bundle(exported(), tmp_path_factory.mktemp("tools"))) as clients:
        yield clients


@pytest.fixture
def prompts(server, monkeypatch):
    """Makes the model say REPLY. The list gains the text of each prompt."""
    model = server.models["bundle"].model
    seen = []

    def astream(chats, astream=model.astream, **options):
        messages = chats[0].messages
        arguments = chats[0].arguments
        seen.append(model.tokenizer.decode(model.chat_prompt(messages, **arguments), skip_special_tokens=False))
        return astream(
            chats, logits_processors=saying(model, REPLY, messages, **arguments)["logits_processors"], **options
        )

    monkeypatch.setattr(model, "astream", astream)
    return seen


def test_a_chat_gives_reasoning_text_and_calls_streamed_or_not(server, prompts):
    fields = {"model": "bundle", "messages": QUESTION, "tools": TOOLS}
    answer = server.client.chat.completions.create(**fields)
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    assert answer.usage.completion_tokens_details.reasoning_tokens > 0
    for choice in answer.choices[0], streamed.choices[0]:
        message = choice.message
        assert (message.content, message.reasoning, message.reasoning_content) == ("So 🙂", "Hm é.", "Hm é.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert {call.function.name for call in message.tool_calls} == {"tide"}
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"

        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "06:12"}
        server.client.chat.completions.create(**fields | {"messages": [*QUESTION, message, result]}, max_tokens=1)
        assert REPLY.replace("🙂\n", "🙂") in prompts[-1]
        assert "06:12" in prompts[-1]


def test_responses_give_them_as_items_that_go_back_as_input(server, prompts):
    fields = {"model": "bundle", "tools": FLAT_TOOLS}
    answer = server.client.responses.create(input="?", **fields)
    with server.client.responses.stream(input="?", **fields) as stream:
        deltas = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        streamed = stream.get_final_response()
    assert list(map(json.loads, deltas)) == ARGUMENTS
    for response in answer, streamed:
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text, response.status) == ("Hm é.", "So 🙂", "completed")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS

        result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "06:12"}
        server.client.responses.create(input=[*QUESTION, *response.output, result], max_output_tokens=1, **fields)
        assert REPLY.replace("🙂\n", "🙂") in prompts[-1]
        assert "06:12" in prompts[-1]


@pytest.mark.parametrize("choice", ["required", NAMED])
def test_a_required_call_fits_its_schema_whatever_the_model_would_say(server, choice):
    more = {"model": "bundle", "parallel_tool_calls": False}
    more["extra_body"] = {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}}
    answer = server.client.chat.completions.create(messages=QUESTION, tools=TOOLS, tool_choice=choice, **more)
    (call,) = answer.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in ARGUMENTS
    assert answer.choices[0].message.content is None
    flat = choice if choice == "required" else {"type": "function", "name": "tide"}
    *_, item = server.client.responses.create(input="?", tools=FLAT_TOOLS, tool_choice=flat, **more).output
    assert json.loads(item.arguments) in ARGUMENTS


def test_a_template_that_cannot_show_calls_refuses_tools(tiny):
    tools = [{"type": "function", "function": {"name": "f"}}]
    with serving(tiny) as server, pytest.raises(openai.BadRequestError, match="tools"):
        server.client.chat.completions.create(model="tiny", messages=QUESTION, tools=tools, stream=True)


def test_instructions_and_a_developer_message_become_one_system_message(server, prompts):
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Two"}]}
    server.client.responses.create(
        model="bundle", instructions="One", input=[developer, *QUESTION], max_output_tokens=1
    )
    assert prompts[-1].startswith("One\n\nTwo?")


def test_no_effort_turns_thinking_off_or_is_refused(server, exported, tmp_path):
    fields = {"model": "bundle", "messages": QUESTION, "reasoning_effort": "none", "max_tokens": 4}
    with pytest.raises(openai.BadRequestError, match=r"reasoning_effort.*cannot be honoured"):
        server.client.chat.completions.create(**fields)

    edited = reply_bundle(exported(), tmp_path, "{{ reasoning_effort }}" + TEMPLATES["xml"])
    with serving(edited) as thinker:
        create = thinker.client.chat.completions.create
        assert create(**fields).usage.completion_tokens_details.reasoning_tokens == 0
        assert create(**fields | {"reasoning_effort": "low"}).usage.completion_tokens_details.reasoning_tokens > 0
        with pytest.raises(openai.BadRequestError, match="contradicts enable_thinking"):
            create(**fields, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
