"""What is learned from a template about its replies, and what is refused."""

import pytest

from tests.reply_chats import Chat
from tests.reply_templates import NAMED_JSON, OPEN_THINK, THINK, each_argument, each_call, template
from twostroke import RequestError

THINKING_PARTS = "{% for part in m.content if part.type == 'thinking' %}<think>{{ part.thinking }}</think>{% endfor %}"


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
    ("source", "opener"),
    [
        (template("{{ m.content.split('</think>')[-1] }}", "<think>\n"), ""),
        (template("{{ m.content }}", "{% if enable_thinking is false %}<think>\n\n</think>{% endif %}"), "<think>"),
        (template(THINKING_PARTS + "{{ m.content if m.content is string else m.content[-1].text }}"), "<think>"),
    ],
)
def test_reasoning_is_found_where_a_template_does_not_write_it_back(source, opener):
    chat = Chat(source, tools=None)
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
