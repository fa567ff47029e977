"""Speculative decoding: cheap guesses at the next tokens, which the model then checks in one pass."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from twostroke.runtime.sequences import TokenSequence
from twostroke.text.prefixes import common_length

_RECENT = 8  # how many earlier occurrences are compared
_LONGEST = 16  # tokens of each that are compared


class Question(NamedTuple):
    token_ids: list[int]  # so far
    room: int  # the most guesses that could be kept
    asker: TokenSequence


class Guesser(Protocol):
    """The requests whose guessers are equal are answered together."""

    def guess(self, questions: Sequence[Question]) -> list[list[int]]: ...


class PromptLookup:
    """For one request. It guesses that the text goes on as it did where its end occurred before.

    A wrong guess costs time, so it guesses no more tokens than have already matched.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)  # the indices that follow each pair of tokens
        self._indexed = 2

    def guess(self, questions: Sequence[Question]) -> list[list[int]]:
        ((token_ids, room, _),) = questions
        for index in range(self._indexed, len(token_ids)):
            self._after[token_ids[index - 2], token_ids[index - 1]].append(index)
        self._indexed = max(self._indexed, len(token_ids))
        ending = _backwards_from(token_ids, len(token_ids))
        earlier = self._after.get(tuple(token_ids[-2:]), [])[-_RECENT:]
        matches = [(common_length(ending, _backwards_from(token_ids, index)), index) for index in earlier]
        matched, start = max(matches, default=(0, 0))
        return [token_ids[start : start + min(self._most, room, matched)]]


def _backwards_from(token_ids: list[int], stop: int) -> list[int]:
    return token_ids[max(stop - _LONGEST, 0) : stop][::-1]
