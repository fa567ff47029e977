"""Chats that a template would refuse, or show only a part of."""

import pytest

from tests.reply_chats import QUESTION, encoder_of, plain_codec
from tests.reply_templates import TEMPLATES
from twostroke import RequestError
from twostroke.text.chat import Conversation

FIRST_SYSTEM = "{% for m in messages %}{% if loop.first or m.role == 'user' %}{{ m.content }};{% endif %}{% endfor %}"


def prompt(source, messages, **arguments):
    return plain_codec().decode(encoder_of(source, plain_codec()).encode(Conversation(messages, arguments)))


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("content", ["Shout", [{"type": "text", "text": "Shout"}]])
def test_a_later_system_message_is_shown_or_refused(role, content):
    messages = [{"role": "system", "content": "Shout"}, *QUESTION, {"role": role, "content": content}]
    assert prompt("{% for m in messages %}{{ m.content }};{% endfor %}", messages) == "Shout;?;Shout;"
    assert prompt(FIRST_SYSTEM, messages[:2]) == "Shout;?;"
    with pytest.raises(RequestError, match="leaves out one of the system or developer messages"):
        prompt(FIRST_SYSTEM, messages)


def calling(*names, **fields):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def result(name):
    return {"role": "tool", "tool_call_id": name, "content": name.upper()}


@pytest.mark.parametrize("form", ["channels", "bare json"])  # one leaves a second call out, and one refuses it
def test_calls_are_parted_where_a_turn_holds_one(form):
    source = TEMPLATES[form]
    parted = prompt(source, [*QUESTION, calling("a", thinking="Hm"), result("a"), calling("b"), result("b")])
    asked = [*QUESTION, calling("a", "b", thinking="Hm")]
    assert prompt(source, [*asked, result("a"), result("b")]) == parted
    assert prompt(source, [*asked, result("b"), result("a")]) == parted
    assert prompt(source, [*asked, {"role": "tool", "content": "A"}, {"role": "tool", "content": "B"}]) == parted
    for names in "", "a", "aa", "ac", "abb":
        with pytest.raises(RequestError, match="one tool call a turn"):
            prompt(source, [*asked, *map(result, names)])


def test_calls_stay_together_where_a_turn_holds_several():
    assert prompt(TEMPLATES["tagged json"], [*QUESTION, calling("a", "b"), result("b"), result("a")]).count("BA") == 1


@pytest.mark.parametrize("content", ["So", [{"type": "text", "text": "So"}]])
def test_content_joins_the_reasoning_where_a_call_may_have_only_one(content):
    refusal = (
        "{% for m in messages if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endfor %}"
    )
    messages = [*QUESTION, calling("a", content=content, reasoning="Hm"), result("a")]
    assert "<|body|>Hm\n\nSo<|next|>" in prompt(refusal + TEMPLATES["channels"], messages)
    assert "Hm\n</think>\n\nSo<call>" in prompt(TEMPLATES["tagged json"], messages)


@pytest.mark.parametrize("fields", [{}, {"description": None, "parameters": None}])
def test_a_tools_optional_fields_are_filled_in_only_for_a_template_that_needs_them(fields):
    function = {"name": "tide", **fields}
    tools = [{"type": "function", "function": function}]
    needy = "{% set f = tools[0].function %}"
    needy += "{{ f.name + ':' + f.description }}{{ f.parameters.properties.keys() | list }}"
    assert prompt(needy, QUESTION, tools=tools) == "tide:[]"
    assert prompt("{{ tools[0].function }}", QUESTION, tools=tools) == str(function)
