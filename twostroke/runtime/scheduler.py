"""Decides which tokens run next, and which pages hold them. Integers only."""

from collections import deque
from dataclasses import dataclass, field, replace

from twostroke.errors import RequestError
from twostroke.runtime.batch import Chunk, Limits, PageCopy
from twostroke.runtime.pages import PageAllocator


@dataclass(eq=False)
class Sequence:
    """Tokens, of which the first `cached` are in the cache. Appending a token gives the scheduler work."""

    token_ids: list[int]
    limit: int  # the most tokens that it will ever put in the cache
    logits_from: int  # tokens from this index on want logits
    cached: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.cached


@dataclass
class Step:
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)  # to make before the chunks run


class Scheduler:
    """First come, first served. A sequence starts once its worst case fits, so none is ever evicted."""

    def __init__(self, pages: PageAllocator, limits: Limits) -> None:
        self.pages = pages
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._limits = limits

    def check_fits(self, sequence: Sequence) -> None:
        if self.pages.pages_for(sequence.limit) > self.pages.page_count:
            raise RequestError(
                f"the request needs {sequence.limit:,} tokens of cache, and the whole cache holds "
                f"{self.pages.page_count * self.pages.page_size:,}. Ask for less, or raise cache_bytes."
            )

    def add(self, sequence: Sequence) -> None:
        self.check_fits(sequence)
        self.waiting.append(sequence)

    def schedule(self) -> Step:
        while self.waiting and self._has_room_for(self.waiting[0]):
            self.running.append(self.waiting.popleft())

        step = Step()
        ready = [sequence for sequence in self.running if sequence.pending]
        # Every decoding sequence gets its token. Prompts share the budget, oldest first.
        budget = self._limits.step_tokens
        for sequence in ready:
            count = 1
            if sequence.pending > 1:
                count = min(sequence.pending, budget)
                budget -= count
            if count:
                start, stop = sequence.cached, sequence.cached + count
                step.copies += self._make_writable(sequence, stop)
                wanted = range(max(sequence.logits_from - start, 0), count)
                step.chunks[sequence] = Chunk(sequence.token_ids[start:stop], start, sequence.pages, wanted)
        return step

    def commit(self, step: Step) -> None:
        for sequence, chunk in step.chunks.items():
            sequence.cached += len(chunk.token_ids)

    def fork(self, parent: Sequence) -> Sequence | None:
        """A running twin that shares the parent's pages until one of them writes. None if there is no room."""
        if not self._has_room_for(parent):
            return None
        child = replace(parent, token_ids=list(parent.token_ids), pages=list(parent.pages))
        self.pages.share(child.pages)
        self.running.append(child)
        return child

    def truncate(self, sequence: Sequence, length: int) -> None:
        del sequence.token_ids[length:]
        sequence.cached = min(sequence.cached, length)
        kept = self.pages.pages_for(sequence.cached)
        self.pages.release(sequence.pages[kept:])
        del sequence.pages[kept:]

    def release(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pages.release(sequence.pages)
        sequence.pages = []

    def _has_room_for(self, sequence: Sequence) -> bool:
        if len(self.running) >= self._limits.max_batch:
            return False
        return sum(self.pages.pages_for(each.limit) for each in (*self.running, sequence)) <= self.pages.page_count

    def _make_writable(self, sequence: Sequence, stop: int) -> list[PageCopy]:
        """Gives the sequence pages of its own for its tokens from `cached` to `stop`."""
        copies = []
        index, filled = divmod(sequence.cached, self.pages.page_size)
        if filled and self.pages.is_shared(shared := sequence.pages[index]):
            sequence.pages[index] = self.pages.allocate()
            self.pages.release([shared])
            copies.append(PageCopy(shared, sequence.pages[index], filled))
        while len(sequence.pages) < self.pages.pages_for(stop):
            sequence.pages.append(self.pages.allocate())
        return copies
