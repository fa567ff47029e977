"""Tokens to text, a piece at a time."""

import copy
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import islice
from typing import Protocol

from twostroke.text.codec import Codec, clean_up, open_to_clean_up
from twostroke.text.stops import StopFinder

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 16  # the most tokens that are kept for the sake of those that follow
_LONGEST_WINDOW = 64  # tokens. Only bytes that are no text get this far.


class TextSink(Protocol):
    """What a request tells of each token that it chooses."""

    @property
    def stopped(self) -> bool: ...

    def push(self, token: int, last: bool) -> str:
        """The text that this token makes final, which is often none."""


def read_all(sink: TextSink, tokens: Iterable[int]) -> str:
    """The text of these tokens, which are the last."""
    tokens = list(tokens)
    return "".join(sink.push(token, index == len(tokens)) for index, token in enumerate(tokens, 1))


class TextStream:
    """Gives out only text that is final: no part of a character, and nothing that may become a stop string."""

    def __init__(
        self, codec: Codec, prompt: Sequence[int], stop_strings: Sequence[str] = (), skip_special_tokens: bool = True
    ) -> None:
        skipped = codec.special_tokens if skip_special_tokens else {}
        self._decoder = TokenDecoder(codec, prompt, skipped)
        self._filter = TextFilter(stop_strings, skipped, codec.settings.clean_up_spaces)

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    def push(self, token: int, last: bool) -> str:
        if self.stopped:
            return ""
        return self._filter.push(self._decoder.push(token, last) + self._filter.marks.get(token, ""), last)

    def read(self, tokens: Iterable[int]) -> str:
        return read_all(self, tokens)

    def copy(self) -> "TextStream":
        twin = copy.copy(self)
        twin._decoder = self._decoder.copy()
        twin._filter = self._filter.copy()
        return twin


class TextFilter:
    """Cleans up the spaces of decoded text, and ends it at a stop string."""

    def __init__(self, stop_strings: Sequence[str], skipped: Mapping[int, str], cleans_up: bool) -> None:
        self._stops = StopFinder(stop_strings, skipped)
        self.marks = self._stops.marks  # what to push for a skipped token that a stop string spells
        self._cleans_up = cleans_up
        self._unclean = ""  # text that the clean-up of spaces may still change

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, text: str, last: bool) -> str:
        if self._cleans_up:
            text = self._unclean + text
            final = len(text) if last else open_to_clean_up(text)
            self._unclean = text[final:]
            text = clean_up(text[:final])
        return self._stops.push(text, last)

    def copy(self) -> "TextFilter":
        twin = copy.copy(self)
        twin._stops = copy.copy(self._stops)
        return twin


class TokenDecoder:
    """Gives out whole characters only. No character goes on past a token in `breaks`."""

    stopped = False

    def __init__(
        self, codec: Codec, prompt: Sequence[int], skipped: Container[int], breaks: Container[int] = ()
    ) -> None:
        self._codec = codec
        self._skipped = skipped
        self._breaks = breaks
        self._window: list[int] = []  # some tokens of context, then the tokens whose text is not all out
        self._read = 0  # characters of the window's text that are out, or that are the prompt's
        self._context = ""
        self._context_tokens = 0
        latest = islice(filter(self._has_text, reversed(prompt)), _CONTEXT)
        self._slide(list(latest)[::-1])

    def push(self, token: int, last: bool) -> str:
        if self._has_text(token):
            self._window.append(token)
        return self._decode(last or token in self._breaks)

    def copy(self) -> "TokenDecoder":
        twin = copy.copy(self)
        twin._window = list(self._window)
        return twin

    def _has_text(self, token: int) -> bool:
        """The ids that pad a vocabulary have none."""
        return token not in self._skipped and self._codec.tokenizer.id_to_token(token) is not None

    def _decode(self, last: bool) -> str:
        text = self._codec.decode(self._window)
        if text.endswith(_INCOMPLETE) and not text.startswith(self._context):
            # Byte fallback marks a whole run of bytes as invalid, the context's too, while its end is incomplete.
            self._window = self._window[self._context_tokens :]
            self._context = ""
            self._read = 0
            text = self._codec.decode(self._window)
        whole = text if last else text.rstrip(_INCOMPLETE)
        is_overlong = len(self._window) > _LONGEST_WINDOW
        if is_overlong:  # at most the last three bytes can still become a character
            whole = max(whole, text[:-3], key=len)
        piece = whole[self._read :]
        self._read += len(piece)
        if piece and whole == text:
            self._slide(self._window)
        elif is_overlong:
            unread = len(text) - self._read
            self._window = self._window[-_CONTEXT:]
            self._context = ""
            self._read = max(len(self._codec.decode(self._window)) - unread, 0)
        return piece

    def _slide(self, tokens: list[int]) -> None:
        """Keeps a short tail that starts on a whole character: a token's leading space depends on what precedes it."""
        self._window = []
        self._context = ""
        for count in range(1, min(len(tokens), _CONTEXT) + 1):
            self._window = tokens[-count:]
            self._context = self._codec.decode(self._window)
            if self._context.strip() and not self._context.startswith(_INCOMPLETE):
                break
        self._read = len(self._context)
        self._context_tokens = len(self._window)
