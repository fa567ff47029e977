"""Tokens to text, a piece at a time."""

import copy

from tokenizers import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Gives out only text that is final: no part of a character, and nothing that may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop_strings: list[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._held = ""  # text that may be the start of a stop string
        self._window: list[int] = []  # some tokens of context, then the tokens whose text is not all out
        self._read = 0  # characters of the window's text that are out, or that are the prompt's
        self._context, self._context_tokens = "", 0
        self._slide(prompt)

    def push(self, token: int, last: bool) -> str:
        """The text that this token makes final, which is often none."""
        if self.stopped:
            return ""
        text = self._held + self._decode(token, last)
        if found := [index for stop in self._stop_strings if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        final = len(text) if last else self._possible_stop(text)
        self._held = text[final:]
        return text[:final]

    def copy(self) -> "TextStream":
        twin = copy.copy(self)
        twin._window = list(self._window)
        return twin

    def _decode(self, token: int, last: bool) -> str:
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        if text.endswith(_INCOMPLETE) and not text.startswith(self._context):
            # Byte fallback marks a whole run of bytes as invalid, the context's too, while its end is incomplete.
            self._window, self._context, self._read = self._window[self._context_tokens :], "", 0
            text = self._tokenizer.decode(self._window)
        whole = text if last else text.rstrip(_INCOMPLETE)
        piece = whole[self._read :]
        self._read += len(piece)
        if piece and whole == text:
            self._slide(self._window)
        return piece

    def _slide(self, tokens: list[int]) -> None:
        """Keeps a short tail that starts on a whole character: a token's leading space depends on what precedes it."""
        for count in range(1, len(tokens) + 1):
            text = self._tokenizer.decode(tokens[-count:])
            if text.strip() and not text.startswith(_INCOMPLETE):
                break
            if count >= 16 and text:
                break
        self._window, self._read = tokens[-count:], len(text)
        self._context, self._context_tokens = text, count

    def _possible_stop(self, text: str) -> int:
        """Where the longest tail that a stop string begins with starts."""
        longest = max(map(len, self._stop_strings), default=0)
        for start in range(max(len(text) - longest + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                return start
        return len(text)
