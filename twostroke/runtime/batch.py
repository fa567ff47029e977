"""What the scheduler hands to a backend, and what a backend promises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.manifest import StateTensor
from twostroke.runtime.sampling import Choice

ENCODER_TOKENS = 1024  # in one pass, unless one text has more

Table = Sequence[int] | NDArray[np.int32]


class Chunk(NamedTuple):
    """One sequence's share of a forward pass."""

    token_ids: Sequence[int]  # at least one
    cached: int  # tokens already in the cache
    pages: Sequence[int]  # enough of them for the cached tokens and the new ones
    logit_indices: Sequence[int]  # which of token_ids want logits
    window_pages: Table | None = None  # the same for windowed layers, if they have a pool of their own
    read_slot: int = 0  # recurrent layers' state after the cached tokens. It is not read if there are none.
    write_slot: int = 0  # where their state after the new ones goes: no chunk of the batch reads that slot


class PageCopy(NamedTuple):
    source: int
    destination: int
    tokens: int
    windowed: bool = False  # whether these are pages of the window's own pool


@dataclass(frozen=True)
class Batch:
    """One forward pass: the new tokens of several sequences, packed end to end."""

    token_ids: NDArray[np.int32]  # [tokens]
    position_ids: NDArray[np.int32]  # [tokens]
    query_offsets: NDArray[np.int32]  # [sequences + 1] where each sequence starts
    cached_lengths: NDArray[np.int32]  # [sequences] tokens already in the cache
    page_table: NDArray[np.int32]  # [sequences, pages] padded with page 0
    logit_indices: NDArray[np.int32]  # [rows] the tokens that want logits
    window_page_table: NDArray[np.int32]  # [sequences, pages] an entry before the window is any page of its pool
    read_slots: NDArray[np.int32]  # [sequences]
    write_slots: NDArray[np.int32]  # [sequences]

    @classmethod
    def pack(cls, chunks: Sequence[Chunk]) -> "Batch":
        offsets = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)]
        page_table = _padded([chunk.pages for chunk in chunks])
        windows = [chunk.window_pages for chunk in chunks if chunk.window_pages is not None]
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        positions = [chunk.cached + index for chunk in chunks for index in range(len(chunk.token_ids))]
        wanted = [start + index for start, chunk in zip(offsets, chunks, strict=False) for index in chunk.logit_indices]
        return cls(
            token_ids=np.array(tokens, np.int32),
            position_ids=np.array(positions, np.int32),
            query_offsets=np.array(offsets, np.int32),
            cached_lengths=np.array([chunk.cached for chunk in chunks], np.int32),
            page_table=page_table,
            logit_indices=np.array(wanted, np.int32),
            window_page_table=_padded(windows) if windows else page_table,
            read_slots=np.array([chunk.read_slot for chunk in chunks], np.int32),
            write_slots=np.array([chunk.write_slot for chunk in chunks], np.int32),
        )

    @property
    def query_lengths(self) -> NDArray[np.int32]:
        return self.query_offsets[1:] - self.query_offsets[:-1]

    @property
    def is_decode(self) -> bool:
        """One token for each sequence, and logits for all of them."""
        return len(self.token_ids) == len(self.cached_lengths) == len(self.logit_indices)

    def inputs(self) -> dict[str, NDArray[np.int32]]:
        """By the graphs' names for them. A graph gives at least one row of logits."""
        logit_indices = self.logit_indices if len(self.logit_indices) else np.zeros(1, np.int32)
        return {
            names.INPUT_IDS: self.token_ids,
            names.POSITION_IDS: self.position_ids,
            names.QUERY_OFFSETS: self.query_offsets,
            names.CACHED_LENGTHS: self.cached_lengths,
            names.PAGE_TABLE: self.page_table,
            names.WINDOW_PAGE_TABLE: self.window_page_table,
            names.READ_SLOTS: self.read_slots,
            names.WRITE_SLOTS: self.write_slots,
            names.LOGIT_INDICES: logit_indices,
        }

    def only(self, sequences: list[int]) -> tuple["Batch", NDArray[np.intp]]:
        """The work of these sequences, in this order, and which rows of logits it gives. The rows keep their order."""
        tokens = np.concatenate([np.arange(self.query_offsets[i], self.query_offsets[i + 1]) for i in sequences])
        moved_to = np.full(len(self.token_ids), -1, np.int32)
        moved_to[tokens] = np.arange(len(tokens))
        rows = np.flatnonzero(moved_to[self.logit_indices] >= 0)
        part = Batch(
            token_ids=self.token_ids[tokens],
            position_ids=self.position_ids[tokens],
            query_offsets=np.cumsum([0, *self.query_lengths[sequences]], dtype=np.int32),
            cached_lengths=self.cached_lengths[sequences],
            page_table=self.page_table[sequences],
            logit_indices=moved_to[self.logit_indices[rows]],
            window_page_table=self.window_page_table[sequences],
            read_slots=self.read_slots[sequences],
            write_slots=self.write_slots[sequences],
        )
        return part, rows


def _padded(lines: Sequence[Table]) -> NDArray[np.int32]:
    table = np.zeros((len(lines), max(map(len, lines))), np.int32)
    for row, line in zip(table, lines, strict=True):
        row[: len(line)] = line
    return table


@dataclass(frozen=True)
class Limits:
    max_batch: int  # sequences that hold cache at one time
    max_length: int  # tokens in one sequence
    cache_bytes: int | None = None  # None: enough for max_batch sequences of max_length
    prefix_reuse: bool = True
    step_tokens: int = 512  # prompt tokens in one forward pass, beside one for each decoding sequence
    shared_step_tokens: int = 512  # the same, in a pass that several callers wait for


@dataclass(frozen=True)
class Capacity:
    """Requests wait for seats and pages only. Each seat has window pages and slots enough."""

    page_size: int  # tokens
    pages: int
    window: int = 0  # tokens. 0: windowed layers, if there are any, keep all of their pages as other layers do.
    window_pages: int = 0
    slots: int = 0

    def seats(self, max_batch: int) -> int:
        """How many sequences may run at one time. A step reads one slot of each, and writes another."""
        return min(max_batch, self.slots // 2) if self.slots else max_batch

    def rows_of(self, tensor: StateTensor) -> int:
        if tensor.kind == "slot":
            return self.slots
        return self.window_pages if self.is_windowed(tensor) else self.pages

    def is_windowed(self, tensor: StateTensor) -> bool:
        """Whether it has the window's pages, and not everyone's."""
        return bool(self.window and tensor.window)


class Outputs(NamedTuple):
    tokens: list[int]  # as from `sampling.choose`, one for each choice
    logits: NDArray[np.float32]  # [rows, vocab] for the other rows, valid until the next run


class Backend(Protocol):
    """Owns the state's memory and runs the graphs. A dense cache is one page for each sequence."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def keeps_idle_pages(self) -> bool:
        """Whether old prefixes may fill all of its pages, or only about as many as its load has needed."""

    def can_choose(self, choice: Choice) -> bool:
        """Whether `run` takes this choice. If not, the caller asks for the logits."""

    def reserve(self, pages: int) -> int:
        """Finds memory for its first pages. Returns how many have it: fewer than that only if memory is short."""

    def run(self, batch: Batch, choices: Sequence[Choice] = ()) -> Outputs:
        """Adds the batch's tokens to the cache. The choices are for its first rows of logits.

        If it raises, what the cache held before is intact, and the batch or any part of it can be run again.
        """

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        """Copies the leading tokens of each source page, in order."""

    def close(self) -> None: ...


@runtime_checkable
class LaunchingBackend(Backend, Protocol):
    """One whose device works while the host does something else."""

    def launch(self, batch: Batch, choices: Sequence[Choice], sources: Sequence[int]) -> Callable[[], list[int]]:
        """Starts a decode step with a choice for every row, and returns what waits for its tokens.

        If there are `sources`, each row's token id is the one that this row of the previous launch chooses, and its
        choice's history lacks that token. At most two launches are outstanding, and none when `run` is called.
        """
