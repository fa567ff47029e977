"""Continuous batching: decides which tokens run next, and who gets the cache. Integers only."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from twostroke.errors import RequestError
from twostroke.runtime.batch import Capacity, Chunk, Limits, PageCopy
from twostroke.runtime.cache import Cache, Prefix
from twostroke.runtime.sequences import Group, TokenSequence
from twostroke.runtime.waiting import WaitingGroups

_WORTH_WAITING = 64  # tokens that a prompt would not have to compute, if it let another go ahead
_LOOKAHEAD = 32  # waiting callers that are tried at each end of the queue, beyond those that are running
_FIRST_TOKEN = range(1)

Reserve = Callable[[int], int]  # as Backend.reserve


@dataclass
class Step:
    chunks: dict[Group, dict[TokenSequence, Chunk]] = field(default_factory=dict)
    copies: list[tuple[Group, PageCopy]] = field(default_factory=list)  # to make, in order, before the chunks run


class Scheduler:
    """A group starts when the pages that it needs now are there, and callers share the seats and the steps evenly.

    When room runs out, a group is set aside and computed again later. Its pages stay as a prefix to reuse until they
    are needed. The oldest group with work gives way only if memory is short, so every group ends or is `stuck`.
    """

    def __init__(self, capacity: Capacity, limits: Limits, keeps_idle_pages: bool = True) -> None:
        self.cache = Cache(capacity, keeps_idle_pages)
        self.pages = self.cache.pages
        self.waiting = WaitingGroups()
        self.running: list[Group] = []
        self._limits = limits
        self._seats = capacity.seats(limits.max_batch)
        self._may_admit = False  # whether anything has changed that could let a waiting group start

    def check_fits(self, group: Group) -> None:
        """Raises unless the group could run alone. Any thread may call it."""
        if group.seats > self._limits.max_batch:
            raise RequestError(
                f"the request needs {group.seats} sequences at one time, and the model was loaded with "
                f"max_batch={self._limits.max_batch}. Raise max_batch."
            )
        if group.seats > self._seats:
            raise RequestError(
                f"the request needs {group.seats} sequences at one time, and the cache holds the recurrent states "
                f"of {self._seats}. Ask for less, or raise cache_bytes."
            )
        pages = self._most_pages(group)
        if pages > self.pages.page_count:
            size = self.pages.page_size
            raise RequestError(
                f"the request needs {pages * size:,} tokens of cache, and the whole "
                f"cache holds {self.pages.page_count * size:,}. Ask for less, or raise cache_bytes."
            )

    def add(self, group: Group) -> None:
        """Also for a group that has been given more work, and that may have been set aside while it had none."""
        self.check_fits(group)
        if group not in self.running and group not in self.waiting:
            self.waiting.add(group)
            self._may_admit = True

    @property
    def may_have_work(self) -> bool:
        """Whether a step could run something, though the last one did not."""
        return self._may_admit and bool(self.waiting)

    def schedule(self, reserve: Reserve) -> Step:
        return self._plain_decoding() or self._full_step(reserve)

    def _plain_decoding(self) -> Step | None:
        """What `_full_step` would give, if nobody may start and each sequence has one token that its last page takes.

        Most steps are such. Python is slow here, since the weights have just pushed all else out of the CPU's caches.
        """
        if self._may_admit:
            return None
        stops = {}
        for group in self.running:
            for sequence in group.sequences:
                if not self.cache.can_append(sequence):
                    return None
                stops[sequence] = sequence.cached + 1
        self.cache.place(list(stops), stops)
        step = Step()
        for group in self.running:
            chunks = {}
            for sequence in group.sequences:
                chunks[sequence] = sequence.chunk(sequence.token_ids[-1:], sequence.cached, _FIRST_TOKEN)
            step.chunks[group] = chunks
        return step

    def _full_step(self, reserve: Reserve) -> Step:
        step = Step()
        for group in sorted(self.running, key=lambda each: each.ticket):
            self._grow(group, step)
        if self._may_admit:
            while self._admit_one(step):
                pass
            self._may_admit = False
        self._fit_into(reserve(self.pages.touched), step)
        counts = self._share_tokens()
        self._place({sequence: sequence.cached + count for (_, sequence), count in counts.items()}, step)
        for (group, sequence), count in counts.items():
            start = sequence.cached
            wanted = range(max(sequence.logits_from - start, 0), count)
            chunk = sequence.chunk(sequence.token_ids[start : start + count], start, wanted)
            step.chunks.setdefault(group, {})[sequence] = chunk
        return step

    def stuck(self) -> list[Group]:
        """The waiting groups that memory is too short for, even with no other group at work."""
        if self._may_admit or any(group.has_work for group in self.running):
            return []
        return self.waiting.fronts(_LOOKAHEAD)

    def is_steady(self, decoding: list[Group]) -> bool:
        """Whether the next step would hold these running groups, and no other."""
        if self.may_have_work:
            return False
        return sum(group.has_work for group in self.running) == len(decoding)

    def extend(self, sequences: list[TokenSequence], reserve: Reserve) -> bool:
        """Gives each room for a token that it does not have yet, if there is room for all."""
        full = [each for each in sequences if len(each.pages) < self.pages.pages_for(len(each.token_ids) + 1)]
        touched = min(self.pages.touched + len(full), self.pages.usable)
        if len(full) > self.pages.available or reserve(touched) < touched:
            return False
        stops = {sequence: len(sequence.token_ids) + 1 for sequence in sequences}
        if not self.cache.slots.extend(stops):
            return False
        for sequence in full:
            sequence.pages.append(self.pages.allocate())
        self.cache.windows.place(self._running_sequences(), stops)
        return True

    def commit(self, group: Group, chunks: dict[TokenSequence, Chunk]) -> None:
        for sequence, chunk in chunks.items():
            self.cache.commit(sequence, chunk)
            if chunk.cached <= sequence.logits_from:  # a waiting prompt may start from this one
                self._may_admit = True

    def notice_pause(self) -> None:
        """A running group has no more work until its caller gives it some, so a waiting one may take its room."""
        self._may_admit = True

    def reorder(self, group: Group, parents: Sequence[int]) -> None:
        """Permutes, drops and forks the group's sequences. Forks share their pages until one of them writes."""
        if len(parents) > group.seats:
            if group in self.running and len(parents) - group.seats > self._free_seats():
                self.set_aside(group)
            group.seats = len(parents)
        old = group.sequences
        dropped = set(old)
        group.sequences = []
        for index in parents:
            parent = old[index]
            if parent in dropped:
                dropped.remove(parent)
                group.sequences.append(parent)
            else:
                group.sequences.append(self.cache.fork(parent))
        for sequence in old:
            if sequence in dropped:
                self.cache.release(sequence, keep=False)

    def release(self, group: Group) -> None:
        if group in self.running:
            self.running.remove(group)
        elif group in self.waiting:
            self.waiting.remove(group)
        for sequence in group.sequences:
            self.cache.release(sequence)
        self._may_admit = True

    def forget_idle(self) -> None:
        """So that the next requests get memory which the backend has already."""
        self.cache.forget_idle(self._running_sequences())

    def lift_shortage(self) -> None:
        """Lets the backend be asked for all of its pages again."""
        self.pages.usable = self.pages.page_count
        self._may_admit = True

    # Making room

    def _fit_into(self, pages: int, step: Step) -> None:
        """Sets aside the groups that were just given pages with no memory behind them. They will get idle ones."""
        if pages >= self.pages.touched:
            return
        for group in list(self.running):
            if any(page >= pages for sequence in group.sequences for page in sequence.pages):
                self.set_aside(group)
        self.pages.shrink(pages)

    def _grow(self, group: Group, step: Step) -> None:
        """Gives a running group the pages for its new tokens, at the cost of others or of itself."""
        for sequence in group.sequences:
            while group in self.running and self.cache.missing_pages(sequence) > self.pages.available:
                self.set_aside(self._by_dispensability()[0])
            if group not in self.running:
                return
            self._make_writable(group, sequence, step)

    def _by_dispensability(self) -> list[Group]:
        """Those without work first, then the youngest of the caller that runs the most."""
        groups = Counter(group.caller for group in self.running)
        return sorted(self.running, key=lambda group: (group.has_work, -groups[group.caller], -group.ticket))

    def set_aside(self, group: Group) -> None:
        had_work = group.has_work
        self.release(group)
        for sequence in group.sequences:
            delivered = max(sequence.logits_from, sequence.cached)
            sequence.logits_from = min(delivered, len(sequence.token_ids) - 1)
            sequence.cached = 0
        if group.shared_prompt:
            first = group.sequences[0]
            group.sequences = [TokenSequence.of_prompt(first.token_ids[: group.shared_prompt], first.salt)]
        if had_work:
            self.waiting.put_back(group)

    def _admit_one(self, step: Step) -> bool:
        """Starts the next group that fits, or that may take the room that it lacks."""
        held: Counter[object] = Counter()
        for group in self.running:
            held[group.caller] += group.seats
        fronts = self.waiting.fronts(len(held) + _LOOKAHEAD)
        for group in sorted(fronts, key=lambda each: (held[each.caller], each.ticket)):
            yielding = self._yielding_to(group, held)
            if group.seats > self._free_seats() + sum(each.seats for each in yielding):
                continue
            prefixes = [self.cache.prefix(sequence) for sequence in group.sequences]
            if any(map(partial(self._is_being_computed, group), group.sequences, prefixes)):
                continue
            if not self._fits(group, prefixes, yielding):
                continue
            self.waiting.remove(group)
            while not self._fits(group, prefixes, []):
                self.set_aside(yielding.pop(0))
            self._start(group, prefixes, step)
            return True
        return False

    def _yielding_to(self, group: Group, held: Counter[object]) -> list[Group]:
        """The running groups that may be set aside for this one, in the order in which they would be."""
        youngest_first = sorted(self.running, key=lambda each: -each.ticket)
        left = held.copy()
        yielding = []
        for other in youngest_first:
            exceeds_its_share = left[other.caller] - other.seats >= held[group.caller] + group.seats
            went_ahead = other.ticket > group.ticket and not held[group.caller]
            if other.has_work and (exceeds_its_share or went_ahead):
                left[other.caller] -= other.seats
                yielding.append(other)
        # A group without work never ends by itself. It gives way once there is nothing else to wait for.
        if all(other in yielding for other in self.running if other.has_work):
            yielding += [other for other in youngest_first if not other.has_work]
        return yielding

    def _fits(self, group: Group, prefixes: list[Prefix], leaving: list[Group]) -> bool:
        """Whether it could start if those were set aside. A page that another group keeps holding costs nothing."""
        if group.seats > self._free_seats() + sum(each.seats for each in leaving):
            return False
        if group.shared_prompt and self._most_pages(group) > self.pages.usable:
            return False  # it starts over when it is set aside, so it would never get further
        released = Counter(page for each in leaving for sequence in each.sequences for page in sequence.pages)
        freed = sum(count == self.pages.holders(page) for page, count in released.items())
        reused = set()
        needed = group.seats - len(group.sequences)  # a page for each fork to come
        for sequence, prefix in zip(group.sequences, prefixes, strict=True):
            whole = prefix.length // self.pages.page_size
            reused.update(prefix.pages[:whole])
            needed += self.pages.pages_for(len(sequence.token_ids)) - whole
        # A reused page that is idle, or would be freed, is no longer available.
        needed += sum(self.pages.holders(page) == released[page] for page in reused)
        return min(needed, self._most_pages(group)) <= self.pages.available + freed

    def _free_seats(self) -> int:
        return self._seats - sum(group.seats for group in self.running)

    def _most_pages(self, group: Group) -> int:
        shared = group.shared_prompt // self.pages.page_size
        return shared + group.seats * (self.pages.pages_for(group.max_tokens) - shared)

    # Pages

    def _running_sequences(self) -> list[TokenSequence]:
        return [sequence for group in self.running for sequence in group.sequences]

    def _place(self, stops: dict[TokenSequence, int], step: Step) -> None:
        # A group that was set aside since has given its copy's page up.
        copies = [
            (group, copy)
            for group, copy in step.copies
            if any(copy.destination in sequence.pages for sequence in group.sequences)
        ]
        self.cache.place(self._running_sequences(), stops, [copy for _, copy in copies])
        step.copies = [(group, each) for group, copy in copies for each in self.cache.windows.with_twins(copy)]

    def _is_being_computed(self, group: Group, sequence: TokenSequence, prefix: Prefix) -> bool:
        """Whether a running prompt is about to add much more of this one to the cache."""
        if sequence.salt is None or prefix.length + _WORTH_WAITING > sequence.logits_from:
            return False
        busy = set()  # other callers, whose later prompts may be a long way off
        for running in self.running:
            for other in running.sequences:
                if other.cached >= other.logits_from or running.caller in busy:
                    continue
                snapshots = [length for length in other.snapshots if length >= prefix.length + _WORTH_WAITING]
                if any(other.will_cache(sequence, length) for length in (prefix.shared + _WORTH_WAITING, *snapshots)):
                    return True
                if running.caller != group.caller:
                    busy.add(running.caller)
        return False

    def _start(self, group: Group, prefixes: list[Prefix], step: Step) -> None:
        self.running.append(group)
        # Allocating evicts idle pages, so every page that is reused is taken first.
        for sequence, prefix in zip(group.sequences, prefixes, strict=True):
            self.cache.start(sequence, prefix)
        for sequence in group.sequences:
            self._make_writable(group, sequence, step)
        if group.reused_tokens is None:
            group.reused_tokens = sum(sequence.cached for sequence in group.sequences)

    def _make_writable(self, group: Group, sequence: TokenSequence, step: Step) -> None:
        if not sequence.pending:
            return
        self.pages.expect(self._limits.max_batch * self.pages.pages_for(len(sequence.token_ids)))
        copy = self.cache.make_writable(sequence)
        if copy:
            step.copies.append((group, copy))

    # Tokens

    def _share_tokens(self) -> dict[tuple[Group, TokenSequence], int]:
        """A sequence past its prompt always gets one token. The callers share the step's budget for the rest."""
        counts = {}
        wanted: dict[object, int] = Counter()  # by caller
        for group in self.running:
            for sequence in group.sequences:
                if sequence.pending:
                    is_decoding = sequence.cached >= sequence.logits_from
                    counts[group, sequence] = 1 if is_decoding else 0
                    wanted[group.caller] += sequence.runnable - counts[group, sequence]
        budget = self._limits.step_tokens
        if len(wanted) > 1:
            budget = min(budget, self._limits.shared_step_tokens)
        shares = {}
        for index, caller in enumerate(sorted(wanted, key=wanted.__getitem__)):
            shares[caller] = min(wanted[caller], budget // (len(wanted) - index))
            budget -= shares[caller]
        for group, sequence in counts:  # a caller's own go one after the other
            extra = min(sequence.runnable - counts[group, sequence], shares[group.caller])
            shares[group.caller] -= extra
            counts[group, sequence] += extra
        return {key: count for key, count in counts.items() if count}
