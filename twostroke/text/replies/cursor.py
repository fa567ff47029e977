"""Reads text that is still arriving. A reader is a generator, which yields whenever it must wait for more."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeVar

from twostroke.text.replies.marks import ANYTHING, MARK, NUMBER, WORD

T = TypeVar("T")
Reading = Generator[None, None, T]

_LONGEST_ANYTHING = 64  # characters
_SPACED = re.compile(rf"[{{}}\[\]:,]|{MARK.pattern}")


class MalformedError(Exception):
    """What began as a tool call is not one."""


class Cursor:
    """Each `take` either moves past what it was asked for, or gives False and stays where it was."""

    def __init__(self) -> None:
        self.characters: list[str] = []
        self.position = 0
        self.has_ended = False

    def since(self, start: int) -> str:
        return "".join(self.characters[start : self.position])

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.characters):
            if self.has_ended:
                return ""
            yield
        return self.characters[self.position]

    def advance(self) -> Reading[str]:
        character = yield from self.peek()
        if not character:
            raise MalformedError
        self.position += 1
        return character

    def read_while(self, belongs: Callable[[str], object]) -> Reading[str]:
        start = self.position
        while True:
            character = yield from self.peek()
            if not character or not belongs(character):
                return self.since(start)
            self.position += 1

    def skip_space(self) -> Reading[str]:
        return self.read_while(str.isspace)

    def take_exactly(self, text: str) -> Reading[bool]:
        start = self.position
        for expected in text:
            if (yield from self.peek()) != expected:
                self.position = start
                return False
            self.position += 1
        return True

    def take(self, marker: str) -> Reading[bool]:
        """With any space before it, and any amount where it has a space, a mark or JSON's punctuation."""
        start = self.position
        for step in _steps(marker):
            if step == " ":
                yield from self.skip_space()
            elif step == ANYTHING:
                yield from self._skip_anything()
            elif step in (WORD, NUMBER):
                yield from self.read_while(is_word)
            elif (yield from self.peek()) == step:
                self.position += 1
            else:
                self.position = start
                return False
        return True

    def take_any(self, markers: Iterable[str]) -> Reading[bool]:
        for marker in markers:
            if (yield from self.take(marker)):
                return True
        return False

    def need(self, *markers: str) -> Reading[None]:
        if not (yield from self.take_any(markers)):
            raise MalformedError

    def sees(self, markers: Iterable[str]) -> Reading[bool]:
        start = self.position
        is_there = yield from self.take_any(markers)
        self.position = start
        return is_there

    def _skip_anything(self) -> Reading[None]:
        limit = self.position + _LONGEST_ANYTHING
        yield from self.read_while(lambda each: self.position < limit and each != "{" and not MARK.match(each))


def is_word(character: str) -> bool:
    return character.isalnum() or character in "_-."


@lru_cache(maxsize=1024)
def _steps(marker: str) -> str:
    """The marker with one space wherever space is free. Never at its end, which would wait for the next token."""
    words = _SPACED.sub(r" \g<0> ", marker).split()
    return "".join(f" {word}" for word in words)
