"""Cheap guesses at the next tokens, which the model then checks in one pass."""

from collections import defaultdict

from twostroke.runtime.pages import common_length

_RECENT = 8  # how many earlier occurrences are compared
_LONGEST = 16


class PromptLookup:
    """Guesses that the text goes on as it did where its end occurred before.

    A wrong guess costs time, so it guesses no more tokens than have already matched.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)  # the indices that follow each pair of tokens
        self._indexed = 2

    def __call__(self, token_ids: list[int], room: int) -> list[int]:
        for index in range(self._indexed, len(token_ids)):
            self._after[token_ids[index - 2], token_ids[index - 1]].append(index)
        self._indexed = max(self._indexed, len(token_ids))
        ending = token_ids[-_LONGEST:][::-1]
        earlier = self._after.get(tuple(token_ids[-2:]), [])[-_RECENT:]
        matches = [(common_length(ending, token_ids[max(i - _LONGEST, 0) : i][::-1]), i) for i in earlier]
        matched, start = max(matches, default=(0, 0))
        return token_ids[start : start + min(self._most, room, matched)]
