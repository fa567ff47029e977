"""Decides which tokens run next, and which pages hold them. Integers only."""

from collections import deque
from collections.abc import Sequence as Many
from dataclasses import dataclass, field, replace

from twostroke.errors import RequestError
from twostroke.runtime.batch import Chunk, Limits, PageCopy
from twostroke.runtime.pages import PageAllocator, Scope, common_length

_WORTH_WAITING = 64  # tokens that a prompt would not have to compute, if it let another go a step ahead


@dataclass(eq=False)
class Sequence:
    """Tokens, of which the first `cached` are in the cache. Appending a token gives the scheduler work."""

    token_ids: list[int]
    logits_from: int  # tokens from this index on want logits
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    scope: Scope | None = None  # None: the one that all share, if prefixes are reused

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.cached


@dataclass(eq=False)
class Group:
    """One request's sequences. They start together, with room for `width` of them of `limit` tokens each."""

    sequences: list[Sequence]
    limit: int
    width: int = 1


@dataclass
class Step:
    chunks: dict[Group, dict[Sequence, Chunk]] = field(default_factory=dict)
    copies: list[PageCopy] = field(default_factory=list)  # to make, in order, before the chunks run


class Scheduler:
    """First come, first served. A group starts once its worst case fits, so none is ever evicted."""

    def __init__(self, pages: PageAllocator, limits: Limits) -> None:
        self.pages = pages
        self.waiting: deque[Group] = deque()
        self.running: list[Group] = []
        self._limits = limits

    def check_fits(self, group: Group) -> None:
        if group.width > self._limits.max_batch:
            raise RequestError(
                f"the request needs {group.width} rows, and the model was loaded with "
                f"max_batch={self._limits.max_batch}. Raise max_batch."
            )
        if self._worst_case(group) > self.pages.page_count:
            raise RequestError(
                f"the request needs {self._worst_case(group) * self.pages.page_size:,} tokens of cache, and the whole "
                f"cache holds {self.pages.page_count * self.pages.page_size:,}. Ask for less, or raise cache_bytes."
            )

    def add(self, group: Group) -> None:
        self.check_fits(group)
        self.waiting.append(group)

    def schedule(self) -> Step:
        while self.waiting and self._fit([*self.running, self.waiting[0]]):
            self.running.append(self.waiting.popleft())

        # A sequence that is past its prompt always gets one token. All others share the budget, oldest first.
        step, budget, prompts = Step(), self._limits.step_tokens, list[list[int]]()
        for group in self.running:
            for sequence in group.sequences:
                if not sequence.cached and not (budget and self._start(sequence, prompts)):
                    continue
                free = int(sequence.pending > 0 and sequence.cached >= sequence.logits_from)
                if not (count := min(sequence.pending, budget + free)):
                    continue
                budget -= count - free
                if not free and sequence.scope is None:
                    prompts.append(sequence.token_ids)
                start, stop = sequence.cached, sequence.cached + count
                step.copies += self._make_writable(sequence, stop)
                wanted = range(max(sequence.logits_from - start, 0), count)
                chunk = Chunk(sequence.token_ids[start:stop], start, sequence.pages, wanted)
                step.chunks.setdefault(group, {})[sequence] = chunk
        return step

    def commit(self, step: Step) -> None:
        for chunks in step.chunks.values():
            for sequence, chunk in chunks.items():
                sequence.cached += len(chunk.token_ids)
                self.pages.record(sequence.pages, sequence.token_ids, chunk.cached, sequence.cached, sequence.scope)

    def enlarge(self, group: Group, limit: int, width: int) -> None:
        """Reserves at least this much for a running group, or raises and changes nothing."""
        larger = replace(group, limit=max(group.limit, limit), width=max(group.width, width))
        self.check_fits(larger)
        if not self._fit([larger if each is group else each for each in self.running]):
            raise RequestError(
                "other requests hold the rows or the cache that this needs. Raise max_batch or cache_bytes."
            )
        group.limit, group.width = larger.limit, larger.width

    def reorder(self, group: Group, parents: Many[int]) -> None:
        """Permutes, drops and forks the group's sequences. Forks share their pages until one of them writes."""
        self.enlarge(group, group.limit, len(parents))
        old, dropped = group.sequences, set(group.sequences)
        group.sequences = []
        for parent in (old[index] for index in parents):
            if parent in dropped:
                dropped.remove(parent)
                group.sequences.append(parent)
            else:
                self.pages.share(parent.pages)
                group.sequences.append(replace(parent, token_ids=list(parent.token_ids), pages=list(parent.pages)))
        for sequence in old:
            if sequence in dropped:
                self.pages.release(sequence.pages, keep=False)

    def truncate(self, sequence: Sequence, cached: int) -> None:
        """Takes all but its first tokens out of the cache."""
        sequence.cached = min(sequence.cached, cached)
        kept = self.pages.pages_for(sequence.cached)
        self.pages.release(sequence.pages[kept:], keep=False)
        del sequence.pages[kept:]
        if (filled := sequence.cached % self.pages.page_size) and not self.pages.is_shared(sequence.pages[-1]):
            self.pages.cut(sequence.pages[-1], filled)

    def release(self, group: Group) -> None:
        (self.running if group in self.running else self.waiting).remove(group)
        for sequence in group.sequences:
            self.pages.release(sequence.pages)
            sequence.pages = []

    def _worst_case(self, group: Group) -> int:
        return group.width * self.pages.pages_for(group.limit)

    def _fit(self, groups: list[Group]) -> bool:
        rows, pages = sum(group.width for group in groups), sum(map(self._worst_case, groups))
        return rows <= self._limits.max_batch and pages <= self.pages.page_count

    def _start(self, sequence: Sequence, prompts: list[list[int]]) -> bool:
        """Gives a new sequence what the cache has of it, unless a prompt in this step is about to add much more."""
        reusable = sequence.token_ids[: sequence.logits_from]
        pages, length = self.pages.longest_prefix(reusable, sequence.scope)
        shares = self._limits.prefix_reuse and sequence.scope is None
        if shares and any(common_length(reusable, each) >= length + _WORTH_WAITING for each in prompts):
            return False
        self.pages.share(pages)
        sequence.pages, sequence.cached = pages, length
        return True

    def _make_writable(self, sequence: Sequence, stop: int) -> list[PageCopy]:
        """Gives the sequence pages of its own for its tokens from `cached` to `stop`."""
        copies, pages = [], self.pages
        index, filled = divmod(sequence.cached, pages.page_size)
        if filled:
            page = sequence.pages[index]
            # What another prompt left further on in the page is worth a copy, if there is a page to spare.
            if pages.is_shared(page) or (pages.recorded(page) > filled and pages.used < pages.page_count):
                sequence.pages[index] = pages.allocate()
                pages.release([page])
                copies.append(PageCopy(page, sequence.pages[index], filled))
            else:
                pages.cut(page, filled)
        while len(sequence.pages) < pages.pages_for(stop):
            sequence.pages.append(pages.allocate())
        return copies
