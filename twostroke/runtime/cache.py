"""What each sequence holds of the cache: its pages, its window's pages and its recurrent state, kept in step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from twostroke.runtime.batch import Capacity, Chunk, PageCopy
from twostroke.runtime.pages import PageAllocator
from twostroke.runtime.sequences import TokenSequence
from twostroke.runtime.slots import Slots
from twostroke.runtime.windows import WindowPages


class Prefix(NamedTuple):
    """The start of a prompt that is in the cache."""

    pages: list[int]
    length: int  # of the tokens from which it can go on
    shared: int  # of those that pages hold. It is more if there is no snapshot after them, or their window is gone.


class Cache:
    """Integers only. Whoever calls it sees to it that there are pages enough."""

    def __init__(self, capacity: Capacity, keeps_idle_pages: bool) -> None:
        self.pages = PageAllocator(capacity.pages, capacity.page_size, keeps_idle_pages)
        self.windows = WindowPages(capacity, keeps_idle_pages)
        self.slots = Slots(capacity.slots, keeps_idle_pages)

    def prefix(self, sequence: TokenSequence) -> Prefix:
        if sequence.salt is None:
            return Prefix([], 0, 0)
        pages, shared = self.pages.longest_prefix(sequence.token_ids[: sequence.logits_from], sequence.salt)
        length = self._resumable(pages, shared, partial(self.slots.longest_prefix, sequence))
        return Prefix(pages[: self.pages.pages_for(length)], length, shared)

    def start(self, sequence: TokenSequence, prefix: Prefix) -> None:
        sequence.pages.extend(prefix.pages)
        self.pages.share(prefix.pages)
        sequence.cached = prefix.length
        self.slots.start(sequence, prefix.shared)

    def missing_pages(self, sequence: TokenSequence) -> int:
        if not sequence.pending:
            return 0
        index, filled = divmod(sequence.cached, self.pages.page_size)
        must_copy = filled > 0 and self.pages.holders(sequence.pages[index]) > 1
        return self.pages.pages_for(len(sequence.token_ids)) - len(sequence.pages) + int(must_copy)

    def can_append(self, sequence: TokenSequence) -> bool:
        """Whether it is decoding one token, for which `make_writable` would have nothing to do."""
        if sequence.pending != 1 or sequence.cached < sequence.logits_from or sequence.snapshots:
            return False
        index, filled = divmod(sequence.cached, self.pages.page_size)
        if not filled:
            return False
        page = sequence.pages[index]
        return self.pages.holders(page) == 1 and self.pages.recorded(page) <= filled

    def make_writable(self, sequence: TokenSequence) -> PageCopy | None:
        """Gives the sequence pages of its own for all of its pending tokens. One may have to be a copy."""
        copy = None
        index, filled = divmod(sequence.cached, self.pages.page_size)
        if filled:
            page = sequence.pages[index]
            # What another prompt left further on in the page is worth a copy, if there is a page to spare.
            is_worth_keeping = self.pages.recorded(page) > filled and self.pages.available > 0
            if self.pages.holders(page) > 1 or is_worth_keeping:
                sequence.pages[index] = self.pages.allocate()
                self.pages.release([page])
                copy = PageCopy(page, sequence.pages[index], filled)
            else:
                self.pages.cut(page, filled)
        while len(sequence.pages) < self.pages.pages_for(len(sequence.token_ids)):
            sequence.pages.append(self.pages.allocate())
        return copy

    def place(
        self, running: Sequence[TokenSequence], stops: Mapping[TokenSequence, int], copies: Sequence[PageCopy] = ()
    ) -> None:
        """Finds a step's slots and window pages, for each sequence's tokens up to its stop. Neither ever runs out."""
        self.slots.place(running, stops)
        self.windows.place(running, stops, copies)

    def commit(self, sequence: TokenSequence, chunk: Chunk) -> None:
        sequence.cached += len(chunk.token_ids)
        if sequence.salt is not None:
            self.pages.record(sequence.pages, sequence.token_ids, chunk.cached, sequence.cached, sequence.salt)
            self.slots.commit(sequence)

    def fork(self, parent: TokenSequence) -> TokenSequence:
        fork = parent.fork()
        self.pages.share(parent.pages)
        self.slots.share(parent, fork)
        return fork

    def truncate(self, sequence: TokenSequence, cached: int) -> None:
        """Takes all but its first tokens out of the cache. Those after its last earlier state then run again."""
        cached = min(sequence.cached, cached)
        sequence.cached = self._resumable(sequence.pages, cached, partial(self.slots.longest_own, sequence))
        if sequence.cached < cached:
            sequence.logits_from = max(sequence.logits_from, cached)
        kept = self.pages.pages_for(sequence.cached)
        self.pages.release(sequence.pages[kept:], keep=False)
        del sequence.pages[kept:]
        filled = sequence.cached % self.pages.page_size
        if filled and self.pages.holders(sequence.pages[-1]) == 1:
            self.pages.cut(sequence.pages[-1], filled)

    def release(self, sequence: TokenSequence, keep: bool = True) -> None:
        """If `keep`, what it held stays as a prefix to reuse, until the room is needed."""
        self.pages.release(sequence.pages, keep)
        del sequence.pages[:]
        self.slots.release(sequence, keep)

    def forget_idle(self, running: Sequence[TokenSequence]) -> None:
        self.pages.forget_idle()
        self.windows.forget_idle(running)
        self.slots.forget_idle()

    def _resumable(self, pages: Sequence[int], length: int, longest_state: Callable[[int], int]) -> int:
        """The most tokens, up to `length`, after which there is both a recurrent state and a whole window."""
        while True:
            length = longest_state(length)
            with_window = self.windows.longest_prefix(pages, length)
            if with_window == length:
                return length
            length = with_window
