"""An encoder's inputs through its chat template, cut to length as sentence-transformers cuts them."""

from typing import Any

from twostroke.bundle.manifest import ChatFormat
from twostroke.errors import ContextLengthError, RequestError
from twostroke.runtime.prompts import PromptReader
from twostroke.text.chat import Conversation
from twostroke.text.codec import CHUNK, Side
from twostroke.text.messages import Message
from twostroke.text.prefixes import common_length
from twostroke.text.saved_chat import kind_of, messages_of, skeleton, template_arguments

_MOST_CUT_OFF = 2**18  # tokens. A chat is tokenized whole before it is cut, which takes memory.
_FILLERS = ("0", "1 2 3 4")  # sentence-transformers' own


class ChatReader:
    """An item is a chat, or a list of one or two texts."""

    def __init__(self, read: PromptReader, form: ChatFormat, side: Side) -> None:
        self._read = read
        self._form = form
        self._side = side

    def ids(self, item: Any, prompt: str, limit: int) -> list[int]:
        """Uncut. An item that is far past the limit is refused."""
        return self._read.chat_ids(self._conversation(self._messages(item, prompt)), limit)

    def cut_ids(self, item: Any, prompt: str, limit: int) -> list[int]:
        codec = self._read.need_codec("read text")
        if kind_of(item) != "chat":
            item = [codec.shortened(text, limit, self._side) if len(text) > CHUNK else text for text in item]
        messages = self._messages(item, prompt)
        most = 2 * limit + _MOST_CUT_OFF

        def check_length(text: str) -> None:
            if codec.surely_exceeds(text, most):
                raise ContextLengthError(
                    f"the chat has more than {most:,} tokens, and this model reads {limit:,}. Shorten it."
                )

        ids = self._read.need_chat().encode(self._conversation(messages), check_length)
        if len(ids) < limit:
            return ids
        ids = ids[:limit] if self._side == "right" else ids[-limit:]
        suffix = self._suffix(messages)[-limit:] if self._form.keeps_suffix else []
        return ids[: limit - len(suffix)] + suffix

    def _messages(self, item: Any, prompt: str) -> list[Message]:
        kind = kind_of(item)
        if kind in self._form.refusals:
            raise RequestError(f"this model cannot take a {kind}, because {self._form.refusals[kind]}.")
        return messages_of(item, prompt, self._form)

    def _conversation(self, messages: list[Message]) -> Conversation:
        return Conversation(messages, template_arguments(self._form))

    def _suffix(self, messages: list[Message]) -> list[int]:
        """What the template writes after the last text: the tokens that two chats with other texts both end in."""
        if not all(isinstance(message.get("content"), str | list) for message in messages):
            return []
        chat = self._read.need_chat()
        try:
            first, second = (chat.encode(self._conversation(skeleton(messages, filler))) for filler in _FILLERS)
        except RequestError:
            return []
        shared = common_length(first[::-1], second[::-1])
        if shared == min(len(first), len(second)):  # the template shows no text
            return []
        return first[len(first) - shared :]
