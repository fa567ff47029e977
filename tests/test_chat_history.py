"""Chats that a template would refuse, or show only a part of."""

import pytest

from tests.test_reply_formats import QUESTION, encoder_of, plain_codec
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
