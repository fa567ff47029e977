"""Keeps what a caller wrote as text, even where it spells a control token such as <|im_end|>.

Each such spelling is put between two private-use characters before the template runs, and is tokenized apart from
what the template wrote. The ids are those of transformers' sanitize_control_tokens.
"""

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from twostroke.errors import RequestError
from twostroke.text.codec import Codec

if TYPE_CHECKING:
    from twostroke.text.template import Template

_OPEN = "\U000f0000"
_CLOSE = "\U000f0001"
# Python's repr and ASCII JSON write those two as escapes.
_ANY_OPEN = rf"(?:{_OPEN}|\\U000f0000|\\udb80\\+udc00)"
_ANY_CLOSE = rf"(?:{_CLOSE}|\\+U000f0001|\\+udb80\\+udc01)"


class ControlTokens:
    """The special tokens, and the other added tokens that a template writes."""

    def __init__(self, codec: Codec, template: "Template") -> None:
        named = codec.settings.chat_control_tokens
        written = "\0".join(template.literals)
        self.codec = codec
        self.ids: set[int] = set()
        for index, token in codec.added_tokens.items():
            is_written = token.content in written and not token.content.isspace()
            if token.special or (is_written if named is None else token.content in named):
                self.ids.add(index)
        tokens = [codec.added_tokens[index] for index in self.ids]
        self.pattern = re.compile(_any_of(token.content for token in tokens))
        self.longest = max((len(token.content) for token in tokens), default=0)
        # Such a token is matched after lower-casing and the like, so it has more spellings than one.
        self.has_variants = codec.tokenizer.normalizer is not None and any(token.normalized for token in tokens)


class Sanitizer:
    """For one chat: `mark` what goes into the template, and `encode` what comes out."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        self._codec = control.codec
        self._spellings: set[str] = set()

    def mark(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._mark_text(value)
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(item) for item in value]
        return value

    def keep_apart(self, messages: list[dict[str, Any]]) -> None:
        """Breaks a control token that would form if the template joined one text to the next."""
        tail = ""
        for holder, key in _texts(messages):
            text = holder[key]
            head = text.lstrip()[: self._control.longest]
            matches = self._control.pattern.finditer(tail + head)
            if any(match.start() < len(tail) < match.end() for match in matches):
                holder[key] = _CLOSE + text
            tail = (tail + text.strip()[-self._control.longest :])[-self._control.longest :]

    def encode(self, rendered: str) -> list[int]:
        # A template that splits a message can part the two characters. One alone still ends a piece.
        marked = re.compile(f"{_ANY_OPEN}({_any_of(self._spellings)}){_ANY_CLOSE}|[{_OPEN}{_CLOSE}]")
        first, *rest = marked.split(rendered)
        token_ids = self._encode_whole(first)
        for spelling, following in zip(rest[::2], rest[1::2], strict=True):
            if spelling:
                token_ids += self._encode_spelling(spelling)
            if following:
                token_ids += _continuing(self._encode_whole, following)
        return token_ids

    def _mark_text(self, text: str) -> str:
        text = text.replace(_OPEN, "").replace(_CLOSE, "")
        spans = [match.span() for match in self._control.pattern.finditer(text)]
        if self._control.has_variants:
            spans += self._variants(text)
        pieces = []
        position = 0
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= position:
                self._spellings.add(text[start:end])
                pieces += [text[position:start], _OPEN, text[start:end], _CLOSE]
                position = end
        return "".join(pieces) + text[position:]

    def _variants(self, text: str) -> list[tuple[int, int]]:
        """Where the tokenizer finds a control token that is not spelled as in the vocabulary."""
        encoding = self._codec.encode(text, add_special_tokens=False)
        spans = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelling = text[start:end]
            if token not in self._control.ids or self._control.pattern.search(spelling):
                continue
            if token not in self._codec.encode_as_text(spelling):  # as the token for unknown text is
                spans.append((start, end))
        return spans

    def _encode_spelling(self, spelling: str) -> list[int]:
        token_ids = _continuing(self._codec.encode_as_text, spelling)
        if self._codec.tokenizer.token_to_id(spelling) in token_ids:
            raise RequestError(
                f"the chat holds {spelling}, which this tokenizer cannot write as text. Remove it, or if you trust "
                "the messages, pass sanitize_control_tokens=False."
            )
        return token_ids

    def _encode_whole(self, text: str) -> list[int]:
        return list(self._codec.encode(text, add_special_tokens=False).ids)


def _continuing(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """As in the middle of a text, since some tokenizers put a space before the start of one."""
    line_end = encode("\n")
    token_ids = encode("\n" + text)
    return token_ids[len(line_end) :] if token_ids[: len(line_end)] == line_end else encode(text)


def _texts(messages: list[dict[str, Any]]) -> list[tuple[dict[str, Any], str]]:
    """The dict and the key of each text of the messages' contents, in order."""
    places = []
    for message in messages:
        content = message.get("content")
        places.append((message, "content"))
        if isinstance(content, list):
            places += [(part, "text") for part in content if isinstance(part, dict)]
    return [(holder, key) for holder, key in places if isinstance(holder.get(key), str)]


def _any_of(strings: Iterable[str]) -> str:
    """A pattern that prefers the longest."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"
