"""What a transformers tokenizer gave for some texts, ids and chats, and whether we give the same."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import msgspec

from twostroke.errors import RequestError, brief
from twostroke.text.chat import ChatEncoder, Conversation
from twostroke.text.codec import Codec
from twostroke.text.prefixes import common_length
from twostroke.text.stream import TextStream


class EncodeCase(msgspec.Struct, frozen=True, tag="encode", omit_defaults=True):
    text: str
    ids: list[int]
    pair: str | None = None
    type_ids: list[int] | None = None


class DecodeCase(msgspec.Struct, frozen=True, tag="decode"):
    ids: list[int]
    skip_special_tokens: bool
    text: str


class ChatCase(msgspec.Struct, frozen=True, tag="chat"):
    messages: list[dict[str, Any]]
    arguments: dict[str, Any]
    now: datetime  # a template may write the date
    ids: list[int]


TextCase = EncodeCase | DecodeCase | ChatCase


def differences(cases: Iterable[TextCase], codec: Codec, chat: ChatEncoder) -> Iterator[str]:
    """A clause for each case in which we differ."""
    for case in cases:
        try:
            difference = _difference(case, codec, chat)
        except RequestError as error:
            difference = f"{_name(case)} is refused ({str(error).rstrip('.')})"
        if difference:
            yield difference


def _difference(case: TextCase, codec: Codec, chat: ChatEncoder) -> str | None:
    if isinstance(case, DecodeCase):
        text = TextStream(codec, [], skip_special_tokens=case.skip_special_tokens).read(case.ids)
        return _compared(_name(case), text, case.text)
    if isinstance(case, ChatCase):
        return _compared(_name(case), chat.encode(Conversation(case.messages, case.arguments), now=case.now), case.ids)
    encoding = codec.encode(case.text, case.pair)
    if encoding.ids != case.ids or case.type_ids is None:
        return _compared(_name(case), encoding.ids, case.ids)
    return _compared(f"the token types of {_name(case)}", encoding.type_ids, case.type_ids)


def _name(case: TextCase) -> str:
    if isinstance(case, DecodeCase):
        return f"decoding {brief(case.text)}"
    if isinstance(case, ChatCase):
        return f"a chat of {len(case.messages)} messages with {', '.join(case.arguments)}"
    if case.pair is not None:
        return f"the pair that starts {brief(case.text)}"
    return f"the text {brief(case.text)}"


def _compared(name: str, found: str | list[int], expected: str | list[int]) -> str | None:
    if found == expected:
        return None
    start = common_length(found, expected)
    shown = slice(start, start + (12 if isinstance(found, str) else 4))
    return f"{name} gives {found[shown]!r} for {expected[shown]!r}, from place {start}"
