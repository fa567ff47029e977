"""The input items of /v1/responses, as a chat's messages."""

from typing import Any, Literal

from twostroke.server.conversation import CalledFunction, Message, ToolCall
from twostroke.server.exchange import Json
from twostroke.server.fields import Fields, parse
from twostroke.text.values import without_nulls


class _Part(Fields, kw_only=True):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    # An output that a client sends back as it got it has these too.
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None


class _Item(Fields, kw_only=True):
    id: str | None = None
    status: str | None = None


class _Said(_Item, kw_only=True, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    phase: str | None = None


class _Called(_Item, kw_only=True, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class _Answered(_Item, kw_only=True, tag="function_call_output"):
    call_id: str
    output: str | list[_Part]


class _Thought(_Item, kw_only=True, tag="reasoning"):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None


_AnyItem: Any = _Said | _Called | _Answered | _Thought


def input_messages(given: str | list[Json], instructions: str | None) -> list[Message]:
    """The reasoning, text and calls of one turn are items of their own there, and one message here."""
    messages = [Message(role="system", content=instructions)] if instructions else []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for index, fields in enumerate(items):
        item = parse({"type": "message", **without_nulls(fields)}, _AnyItem, f"input[{index}]")
        match item:
            case _Thought():
                messages.append(Message(role="assistant", reasoning=_text(item.content or []) or None))
            case _Said(role="assistant"):
                if _assistant_turn(messages).content is not None:
                    messages.append(Message(role="assistant"))
                messages[-1].content = _text(item.content)
            case _Said():
                messages.append(Message(role=item.role, content=_text(item.content)))
            case _Called():
                turn = _assistant_turn(messages)
                call = ToolCall(id=item.call_id, function=CalledFunction(name=item.name, arguments=item.arguments))
                turn.tool_calls = turn.tool_calls or []
                turn.tool_calls.append(call)
            case _Answered():
                messages.append(Message(role="tool", content=_text(item.output), tool_call_id=item.call_id))
    return messages


def _assistant_turn(messages: list[Message]) -> Message:
    if not messages or messages[-1].role != "assistant":
        messages.append(Message(role="assistant"))
    return messages[-1]


def _text(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
