"""The pages of layers with a sliding window, which come from a smaller pool than other layers' do."""

import heapq
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from twostroke.runtime.batch import Capacity, PageCopy
from twostroke.runtime.capacity import pages_of_a_window
from twostroke.runtime.pages import ALWAYS_KEPT, pages_for
from twostroke.runtime.sequences import TokenSequence


class WindowPages:
    """A page of the KV cache may have a twin in the window's pool, for the same tokens.

    So sharing, forking and finding a prefix are done once, by pages. A twin that is in no running sequence's window is
    idle: a later prompt may start from it, until it is the oldest and another is needed.
    """

    def __init__(self, capacity: Capacity, keeps_idle: bool = True) -> None:
        self._window = capacity.window
        self._page_size = capacity.page_size
        self._count = capacity.window_pages
        self._worth_touching = self._count if keeps_idle else 0  # beyond so many, idle twins give way. Load raises it.
        self._free = list(range(capacity.window_pages))  # a heap, so that a backend's memory grows with the load
        self._twins = np.zeros(capacity.pages if self._window else 0, np.int32)  # by page. Stale where there is none.
        self._twinned: dict[int, None] = {}  # the pages that have one, the oldest first

    def longest_prefix(self, pages: Sequence[int], length: int) -> int:
        """The most of these pages' first `length` tokens from which a sequence can go on."""
        if not self._window:
            return length
        index = pages_for(length, self._page_size) - 1
        while index >= self._reach(length, length).start:
            if pages[index] not in self._twinned:
                length = index * self._page_size
            index -= 1
        return length

    def place(
        self, running: Sequence[TokenSequence], stops: Mapping[TokenSequence, int], copies: Sequence[PageCopy] = ()
    ) -> None:
        """Finds twins for the copies' destinations, and for each sequence's tokens up to its stop."""
        if not self._window:
            return
        written = [copy.destination for copy in copies]
        for sequence, stop in stops.items():
            written += sequence.pages[sequence.cached // self._page_size : pages_for(stop, self._page_size)]
        lacking = [page for page in dict.fromkeys(written) if page not in self._twinned]
        self._follow_load(len(running), len(lacking))
        if len(self._twinned) + len(lacking) > self._worth_touching:
            needed = {*self._needed(running), *written, *(copy.source for copy in copies)}
            # More than are lacking, so that the next steps need not look for idle ones again.
            self._evict(needed, len(lacking) + len(self._twinned) // 16)
        for page in lacking:
            self._twins[page] = heapq.heappop(self._free)
        for page in written:
            self._twinned.pop(page, None)
            self._twinned[page] = None
        for sequence in stops:
            sequence.window_pages = self._twins[sequence.pages]

    def with_twins(self, copy: PageCopy) -> list[PageCopy]:
        """The copy, and that of its pages' twins."""
        if not self._window:
            return [copy]
        source, destination = self._twins[[copy.source, copy.destination]].tolist()
        return [copy, PageCopy(source, destination, copy.tokens, windowed=True)]

    def forget_idle(self, running: Sequence[TokenSequence]) -> None:
        """Memory is short, so from now on idle twins take no more of it than the load calls for."""
        self._worth_touching = 0
        self._evict(self._needed(running), len(self._twinned))

    def _follow_load(self, sequences: int, new_pages: int) -> None:
        busy = sequences * pages_of_a_window(self._window, self._page_size) + new_pages
        idle = max(busy, ALWAYS_KEPT // self._page_size)
        self._worth_touching = min(max(self._worth_touching, busy + idle), self._count)

    def _reach(self, start: int, stop: int) -> slice:
        """Of a sequence's pages, those that its tokens from `start` to `stop` read or write."""
        first_token = max(start - self._window + 1, 0)
        return slice(first_token // self._page_size, pages_for(stop, self._page_size))

    def _needed(self, running: Sequence[TokenSequence]) -> set[int]:
        needed: set[int] = set()
        for sequence in running:
            needed.update(sequence.pages[self._reach(sequence.cached, sequence.cached)])
        return needed

    def _evict(self, needed: set[int], most: int) -> None:
        idle = (page for page in self._twinned if page not in needed)
        for page in list(islice(idle, most)):
            del self._twinned[page]
            heapq.heappush(self._free, int(self._twins[page]))
