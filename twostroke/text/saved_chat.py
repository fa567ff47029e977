"""The chat that sentence-transformers makes of a text, a pair or a chat, for a model that has a chat template."""

from typing import Any, Literal

from twostroke.bundle.manifest import ChatFormat
from twostroke.text.messages import Message

Kind = Literal["text", "pair", "chat"]


def is_chat(item: object) -> bool:
    """A list of messages, or one message."""
    first = item[0] if isinstance(item, list | tuple) and item else item
    return isinstance(first, dict)


def kind_of(item: Any) -> Kind:
    """Here and below, an item is a chat or a list of one or two texts."""
    if is_chat(item):
        return "chat"
    return "text" if len(item) == 1 else "pair"


def messages_of(item: Any, prompt: str, form: ChatFormat) -> list[Message]:
    def message(role: str, text: str) -> Message:
        return {"role": role, "content": _content(text, form.in_parts)}

    system = [message("system", prompt)] if prompt else []
    match kind_of(item):
        case "text":
            return [*system, message("user", item[0])]
        case "pair":
            return [*system, message("query", item[0]), message("document", item[1])]
    return [*system, item] if isinstance(item, dict) else [*system, *item]


def template_arguments(form: ChatFormat) -> dict[str, Any]:
    return {"add_generation_prompt": False, **form.arguments}


def skeleton(messages: list[Message], filler: str) -> list[Message]:
    """The same chat with one text in all but its system messages."""
    filled = []
    for message in messages:
        content = _content(filler, isinstance(message.get("content"), list))
        filled.append(message if message["role"] == "system" else message | {"content": content})
    return filled


def _content(text: str, in_parts: bool) -> object:
    return [{"type": "text", "text": text}] if in_parts else text
