"""Text in which each control token is one character, its mark, so that it differs from the same spelling as text."""

import re

from twostroke.text.control import ControlTokens
from twostroke.text.prefixes import common_length

# Marks are lone surrogates, which no decoded text holds. Those of stop strings start at 0xD800.
_FIRST_MARK = 0xDC00
_MOST_MARKS = 1000
MARK = re.compile("[\udc00-\udff0]")

# What a marker may hold besides text and marks.
WORD = "\udffd"  # a call's id, or another word that varies
NUMBER = "\udffe"  # a call's place in its reply
ANYTHING = "\udfff"  # a short stretch of text, up to a mark

_TAG_START = re.compile(r"\s*(<|\[[A-Z])")
_UNIT = re.compile(r"<[^<>\s]+>|\[/?[A-Z_ ]+\]|\w+|.", re.DOTALL)


class Marks:
    """Gives a control token its mark when a rendering first shows it."""

    def __init__(self, control: ControlTokens) -> None:
        self.of_token: dict[int, str] = {}
        self.spellings: dict[int, str] = {}  # for str.translate
        self._pattern = control.pattern
        self._tokens = {control.codec.added_tokens[token].content: token for token in control.ids}

    def learn(self, text: str) -> str:
        for spelling in self._pattern.findall(text):
            token = self._tokens[spelling]
            if token not in self.of_token and len(self.of_token) < _MOST_MARKS:
                code = _FIRST_MARK + len(self.of_token)
                self.of_token[token] = chr(code)
                self.spellings[code] = spelling
        return self.mark(text)

    def mark(self, text: str) -> str:
        return self._pattern.sub(lambda match: self.of_token.get(self._tokens[match[0]], match[0]), text)

    def token(self, mark: str) -> int:
        return self._tokens[self.spellings[ord(mark)]]


def units(text: str) -> list[str]:
    """Marks, tags, words and other single characters. A marker never starts or ends inside one."""
    return _UNIT.findall(text)


def common_start(first: str, second: str) -> str:
    return "".join(_common(units(first), units(second)))


def common_end(first: str, second: str) -> str:
    backwards = _common(units(first)[::-1], units(second)[::-1])
    return "".join(reversed(backwards))


def stands_out(marker: str) -> bool:
    """Whether it has a control token or starts with a tag. Bare words and JSON could be part of any answer."""
    return bool(MARK.search(marker) or _TAG_START.match(marker))


def before_marks(text: str) -> str:
    return MARK.split(text, maxsplit=1)[0]


def _common(first: list[str], second: list[str]) -> list[str]:
    return first[: common_length(first, second)]
