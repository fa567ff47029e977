"""Recurrent layers' state, for graphs that take a pool of slots and for those that take a row for each sequence."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from twostroke.bundle.manifest import StateTensor
from twostroke.runtime.backends.onnxruntime.memory import Binding, HostMemory, Memory
from twostroke.runtime.batch import Batch

_ALIGNMENT = 256


class SlotPool:
    """On the host. The graph reads and writes the slots where they are."""

    version = 0

    def __init__(self, state: Sequence[StateTensor], slots: int) -> None:
        self._state = state
        self._memory = HostMemory()
        self.tensors: list[Any] = [self._memory.zeros(tensor.slot_shape(slots)) for tensor in state]

    def bindings(self) -> list[Binding]:
        return self._memory.bindings(self._state, self.tensors)

    def read(self, batch: Batch) -> None:
        """The graph does it."""

    def write(self, batch: Batch) -> None:
        """The graph does it."""


class _Alike(NamedTuple):
    """Tensors with entries of one size. One strided copy moves a sequence's entry of each."""

    tensors: list[StateTensor]
    entry_bytes: int
    offset: int  # within a slot
    rows: int  # the address of the first tensor's rows
    pitch: int  # from one tensor's rows to the next's


class SlotRows:
    """Each step copies the batch's slots into adjacent rows, which the graph updates in place, and copies them out."""

    def __init__(self, state: Sequence[StateTensor], memory: Memory, seats: int) -> None:
        self.version = 0  # the number of rows to bind
        self.tensors: list[Any] = []  # the memory owns all of it
        self._memory = memory
        by_size = defaultdict(list)
        for tensor in state:
            by_size[memory.entry_bytes(tensor)].append(tensor)
        self._groups = []
        self._slot_bytes = 0
        for size, tensors in by_size.items():
            pitch = -(-seats * size // _ALIGNMENT) * _ALIGNMENT
            self._groups.append(_Alike(tensors, size, self._slot_bytes, memory.allocate(len(tensors) * pitch), pitch))
            self._slot_bytes += len(tensors) * size
        self._zeros = memory.allocate(self._slot_bytes)
        self._slots: dict[int, int] = {}  # addresses. A slot gets its memory when it is first written.

    def bindings(self) -> list[Binding]:
        return [
            Binding(tensor, tensor.slot_shape(self.version), group.rows + index * group.pitch)
            for group in self._groups
            for index, tensor in enumerate(group.tensors)
        ]

    def read(self, batch: Batch) -> None:
        self.version = len(batch.cached_lengths)
        for row, slot in enumerate(batch.read_slots.tolist()):
            address = self._slots[slot] if batch.cached_lengths[row] else self._zeros
            for group in self._groups:
                rows, stored = _sides(group, row, address)
                self._memory.copy_rows(rows, stored, group.entry_bytes, len(group.tensors))

    def write(self, batch: Batch) -> None:
        for row, slot in enumerate(batch.write_slots.tolist()):
            if slot not in self._slots:
                self._slots[slot] = self._memory.allocate(self._slot_bytes)
            for group in self._groups:
                rows, stored = _sides(group, row, self._slots[slot])
                self._memory.copy_rows(stored, rows, group.entry_bytes, len(group.tensors))


def _sides(group: _Alike, row: int, slot_address: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """A row's entries and a slot's, each as an address and a pitch."""
    return (group.rows + row * group.entry_bytes, group.pitch), (slot_address + group.offset, group.entry_bytes)
