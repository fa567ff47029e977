"""Finds stop strings in text that arrives a piece at a time."""

from collections.abc import Mapping, Sequence

_FIRST_MARK = 0xD800  # lone surrogates, which no decoded text holds


class StopFinder:
    """A special token that is left out of the text still counts for the stop strings that spell it.

    It then stands in the text as a mark of one character, which the other stop strings and the caller never see.
    """

    def __init__(self, stop_strings: Sequence[str], skipped: Mapping[int, str]) -> None:
        self.stopped = False
        self._held = ""  # text that may be the start of a stop string
        self._plain = list(stop_strings)
        self.marks: dict[int, str] = {}
        marked = self._plain
        longest_first = sorted(skipped, key=lambda token: -len(skipped[token])) if stop_strings else []
        for token in longest_first:
            if any(skipped[token] in stop for stop in marked):
                self.marks[token] = chr(_FIRST_MARK + len(self.marks))
                marked = [stop.replace(skipped[token], self.marks[token]) for stop in marked]
        self._marked = sorted(set(marked) - set(self._plain))
        self._unmark = dict.fromkeys(map(ord, self.marks.values()))

    def push(self, text: str, last: bool) -> str:
        """The text that is now known to come before any stop string."""
        if not self._plain:
            return text
        text = self._held + text
        shown = self._shown(text)
        starts = [shown.find(stop) for stop in self._plain if stop in shown]
        starts += [len(self._shown(text.partition(stop)[0])) for stop in self._marked if stop in text]
        if starts:
            self.stopped = True
            return shown[: min(starts)]
        if last:
            return shown
        places = [index for index, character in enumerate(text) if ord(character) not in self._unmark] + [len(text)]
        final = min(places[_possible_start(shown, self._plain)], _possible_start(text, self._marked))
        self._held = text[final:]
        return self._shown(text[:final])

    def _shown(self, text: str) -> str:
        return text.translate(self._unmark)


def _possible_start(text: str, stop_strings: list[str]) -> int:
    """Where the longest tail that a stop string begins with starts."""
    longest = max(map(len, stop_strings), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        if any(stop.startswith(text[start:]) for stop in stop_strings):
            return start
    return len(text)
