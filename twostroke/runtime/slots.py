"""The slots that hold recurrent layers' state, for running sequences and as snapshots of earlier ones."""

import heapq
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from twostroke.runtime.capacity import most_slots
from twostroke.runtime.sequences import TokenSequence

_WORTH_KEEPING = 64  # tokens. Ending a chunk for a snapshot costs a step, which should save at least so many later.
# A chat's next turn may not repeat the very end of this one's prompt, such as the mark that opens its reasoning.
_TAIL = 16

Snapshot = tuple[bytes, bytes]  # a salt, and the token ids that the state has seen


class Slots:
    """A state cannot be cut back to an earlier token, so none is changed: a step reads one slot and writes another.

    A fork or a snapshot is then one more holder of a slot, and a failed step or a wrong guess leaves the old state.
    """

    def __init__(self, count: int, keeps_idle: bool = True) -> None:
        self.count = count
        self._worth_touching = count if keeps_idle else 0  # beyond so many, a snapshot gives way. Load raises it.
        self._holders = [0] * count  # sequences
        self._free = list(range(count))  # a heap, so that a backend's memory grows with the load
        self._snapshots: OrderedDict[Snapshot, int] = OrderedDict()  # in the order in which they give way
        self._kept: set[int] = set()  # their slots

    @property
    def available(self) -> int:
        return self._holders.count(0)

    def longest_prefix(self, sequence: TokenSequence, length: int) -> int:
        """The most of its first `length` tokens that a snapshot has seen."""
        if not self.count:
            return length
        salt, tokens = _snapshot(sequence, length)
        sizes = [len(seen) for own_salt, seen in self._snapshots if own_salt == salt and tokens.startswith(seen)]
        return max(sizes, default=0) // array("i").itemsize

    def longest_own(self, sequence: TokenSequence, length: int) -> int:
        """The same, among the states that the sequence itself still holds."""
        if not self.count:
            return length
        return max((seen for seen in sequence.slots if seen <= length), default=0)

    def start(self, sequence: TokenSequence, shared: int) -> None:
        """Resumes from the snapshot at its cached length. An earlier prompt had the same first `shared` tokens."""
        if not self.count or sequence.salt is None:
            return
        if sequence.cached:
            key = _snapshot(sequence, sequence.cached)
            self._snapshots.move_to_end(key, last=not sequence.is_a_guess)
            self._hold(sequence, sequence.cached, self._snapshots[key])
        last = sequence.cached
        sequence.snapshots = []
        for length in shared, sequence.logits_from - _TAIL:
            if length >= last + _WORTH_KEEPING and not sequence.is_a_guess:
                sequence.snapshots.append(length)
                last = length
        sequence.snapshots.append(len(sequence.token_ids))

    def place(self, running: Sequence[TokenSequence], stops: Mapping[TokenSequence, int]) -> None:
        """Gives each sequence a slot for its state after so many tokens."""
        if not self.count:
            return
        self._worth_touching = max(self._worth_touching, most_slots(len(running)))
        for sequence in running:
            self._drop(sequence, [seen for seen in sequence.slots if seen != sequence.cached])
        for sequence, stop in stops.items():
            self._hold(sequence, stop, self._take())

    def extend(self, stops: Mapping[TokenSequence, int]) -> bool:
        """The same, for the step after one that is still running, if there are slots enough."""
        if not self.count:
            return True
        for sequence in stops:
            self._drop(sequence, [seen for seen in sequence.slots if seen < sequence.cached])
        if len(stops) > self.available:
            return False
        for sequence, stop in stops.items():
            self._hold(sequence, stop, self._take())
        return True

    def commit(self, sequence: TokenSequence) -> None:
        if sequence.cached in sequence.snapshots:
            sequence.snapshots.remove(sequence.cached)
            self._keep(sequence)

    def share(self, parent: TokenSequence, fork: TokenSequence) -> None:
        if parent.cached in parent.slots:
            self._hold(fork, parent.cached, parent.slots[parent.cached])

    def release(self, sequence: TokenSequence, keep: bool = True) -> None:
        may_be_continued = keep and sequence.salt is not None and not sequence.is_a_guess
        if may_be_continued and sequence.cached in sequence.slots:
            self._keep(sequence)
        self._drop(sequence, list(sequence.slots))
        sequence.snapshots = []

    def forget_idle(self) -> None:
        """Memory is short, so from now on the snapshots take no more of it than the load calls for."""
        self._worth_touching = 0
        for key in list(self._snapshots):
            self._forget(key)

    def _take(self) -> int:
        if not self._free or self._free[0] >= self._worth_touching:
            idle = next((key for key, slot in self._snapshots.items() if not self._holders[slot]), None)
            if idle is not None:
                self._forget(idle)
        return heapq.heappop(self._free)

    def _hold(self, sequence: TokenSequence, seen: int, slot: int) -> None:
        sequence.slots[seen] = slot
        self._holders[slot] += 1

    def _drop(self, sequence: TokenSequence, lengths: list[int]) -> None:
        for seen in lengths:
            slot = sequence.slots.pop(seen)
            self._holders[slot] -= 1
            self._free_if_unused(slot)

    def _keep(self, sequence: TokenSequence) -> None:
        key = _snapshot(sequence, sequence.cached)
        if key in self._snapshots:
            self._forget(key)
        self._snapshots[key] = sequence.slots[sequence.cached]
        self._kept.add(self._snapshots[key])

    def _forget(self, key: Snapshot) -> None:
        slot = self._snapshots.pop(key)
        self._kept.remove(slot)
        self._free_if_unused(slot)

    def _free_if_unused(self, slot: int) -> None:
        if not self._holders[slot] and slot not in self._kept:
            heapq.heappush(self._free, slot)


def _snapshot(sequence: TokenSequence, length: int) -> Snapshot:
    assert sequence.salt is not None
    return sequence.salt, array("i", sequence.token_ids[:length]).tobytes()
