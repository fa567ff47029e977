"""Checks a conversation's messages, and puts them in the form that templates expect."""

import re
from collections.abc import Callable
from typing import Any

from twostroke.errors import TEXT_ONLY, LimitError, RequestError, brief
from twostroke.text.values import plain_data, without_nulls

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")  # its names, the one that wins first
RESULT_ROLES = ("tool", "ipython", "function")
_BODIES = ("content", "tool_calls", *REASONING)
# Stand-ins for texts, to see which of them a template shows. They are digits, which survive any filter.
_PART_LABEL = "90817{:06}{:06}"  # with the places of the message and of its part
_MESSAGE_LABEL = "90818{:06}"
_LABEL = re.compile(r"90817\d{12}|90818\d{6}")
_MEDIA = ("image", "audio", "video", "file")  # as in the type of a part: "image_url", "input_audio"


def prepare(given: object) -> list[Message]:
    """A copy without null fields, and with the reasoning under each name that templates read."""
    messages = plain_data(given, "the chat") if isinstance(given, list | tuple) else None
    if not messages or not all(map(_is_message, messages)):
        raise RequestError('messages is a list of at least one {"role": ..., "content": ...}.')
    prepared = []
    for message in messages:
        message = without_nulls(message)
        reasoning = [message[name] for name in REASONING if name in message]
        if reasoning:
            message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
        _check_content(message)
        prepared.append(message)
    return prepared


def join_unread_parts(messages: list[Message], render: Callable[[list[Message]], str]) -> None:
    """Joins each list of text parts that the template would print as a list, fail on, or leave any of out."""
    probes = list(messages)
    labels: dict[int, list[str]] = {}  # by message, one for each of its texts
    for index, message in enumerate(messages):
        parts = _parts(message)
        for place, part in enumerate(parts):
            if _is_text(part):
                labels.setdefault(index, []).append(_PART_LABEL.format(index, place))
                # A template that prints the list, and not its texts, also prints this other field.
                parts[place] = part | {"text": labels[index][-1], "printed": _MESSAGE_LABEL.format(index)}
                probes[index] = message | {"content": parts}
    if not labels:
        return
    try:
        shown = set(_LABEL.findall(render(probes)))
    except LimitError:
        raise
    except RequestError:
        shown = set()
    for index, own in labels.items():
        is_printed = _MESSAGE_LABEL.format(index) in shown
        if shown.issuperset(own) and not is_printed:
            continue
        parts = _parts(messages[index])
        if not all(map(_is_text, parts)):
            raise RequestError(f"message {index + 1} has a part that is not text, and this template takes only text.")
        text = text_of(parts)
        wants_a_string = is_printed or shown.isdisjoint(own)
        messages[index]["content"] = text if wants_a_string else [{"type": "text", "text": text}]


def check_system_messages(messages: list[Message], render: Callable[[list[Message]], str]) -> None:
    """Many templates look for a system message only at the start, and pass over any other."""
    places = [index for index, message in enumerate(messages) if message["role"] in ("system", "developer")]
    labels = {index: _MESSAGE_LABEL.format(index) for index in places if messages[index].get("content")}
    if set(labels) <= {0}:
        return
    probes = list(messages)
    for index, label in labels.items():
        content = [{"type": "text", "text": label}] if _parts(messages[index]) else label
        probes[index] = messages[index] | {"content": content}
    shown = set(_LABEL.findall(render(probes)))
    for index, label in labels.items():
        if label not in shown:
            raise RequestError(
                "this model's chat template leaves out one of the system or developer messages "
                f"({brief(messages[index]['content'])}). Put their text in the first message, or in a user's."
            )


def text_of(content: object) -> str:
    """Of a string, or of a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple) or not all(map(_is_text, content)):
        raise RequestError(f"this chat template takes only text in place of {brief(content)}.")
    return "".join(part["text"] for part in content)


def _is_message(message: object) -> bool:
    if not isinstance(message, dict):
        return False
    return isinstance(message.get("role"), str) and any(name in message for name in _BODIES)


def _parts(message: Message) -> list[Any]:
    content = message.get("content")
    return list(content) if isinstance(content, list | tuple) else []


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _check_content(message: Message) -> None:
    """A tool's result may be any data. Any other list holds parts."""
    is_result = message["role"] in RESULT_ROLES
    if message.get("content") in ([], ()) and not is_result:
        message["content"] = ""
    for part in _parts(message):
        kind = part.get("type") if isinstance(part, dict) else None
        is_media = isinstance(kind, str) and any(word in _MEDIA for word in kind.split("_"))
        if is_media and (not is_result or kind == "image_url"):
            raise RequestError(f"a message has a part of type {kind!r}. {TEXT_ONLY}")
        is_other_text = isinstance(kind, str) and kind.endswith("text") and not _is_text(part)
        if not is_result and (kind is None or is_other_text):
            raise RequestError('each part of a message\'s content is {"type": "text", "text": ...}.')
