"""The small arrays that a step sends to the GPU, in pinned memory at addresses that never change."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.manifest import DecoderManifest
from twostroke.plugins.binding import ADDEND, CHOICE, MAX_BANNED
from twostroke.runtime.backends.gpu import Device
from twostroke.runtime.backends.tensorrt.pool import FILLER_PAGE
from twostroke.runtime.batch import Batch
from twostroke.runtime.sampling import Choice

CHOICES = "choices"
SOURCES = "sources"
MAX_BIASED = 4096  # tokens of one row
_ALIGNMENT = 256  # of TensorRT's input addresses
_GREEDY = (0, 0, 0, 0.0, 1.0, 0.0, 1.0, -1, [-1] * MAX_BANNED)


class Staging:
    """One block goes up at every step. The page tables and the penalties' tables go up only where they change."""

    def __init__(
        self, device: Device, manifest: DecoderManifest, max_tokens: int, max_batch: int, table_width: int
    ) -> None:
        self._device = device
        self._vocab_size = manifest.vocab_size
        sizes = {names.INPUT_IDS: max_tokens, names.POSITION_IDS: max_tokens, names.LOGIT_INDICES: max_tokens}
        sizes |= {names.QUERY_OFFSETS: max_batch + 1, names.CACHED_LENGTHS: max_batch, SOURCES: max_batch}
        if manifest.state_of_kind("slot"):
            sizes |= {names.READ_SLOTS: max_batch, names.WRITE_SLOTS: max_batch}
        sizes[CHOICES] = max_batch * CHOICE.itemsize // 4
        starts = np.cumsum([0, *(-(-4 * size // _ALIGNMENT) * _ALIGNMENT for size in sizes.values())]).tolist()
        self._block = device.pinned(starts[-1] // 4, np.int32)
        self._block_address = device.allocate(starts[-1])
        self._arrays: dict[str, NDArray[Any]] = {}
        self.addresses: dict[str, int] = {}
        for (name, size), start in zip(sizes.items(), starts, strict=False):
            self._arrays[name] = self._block[start // 4 :][:size]
            self.addresses[name] = self._block_address + start
        self._choices = self._arrays[CHOICES].view(CHOICE)

        has_window = any(tensor.window for tensor in manifest.state)
        self._tables = {}
        for name in (names.PAGE_TABLE, names.WINDOW_PAGE_TABLE) if has_window else (names.PAGE_TABLE,):
            self._tables[name] = device.pinned((max_batch, table_width), np.int32)
            self.addresses[name] = device.allocate(self._tables[name].nbytes)
        self._seen = device.pinned((max_batch, -(-self._vocab_size // 32)), np.uint32)
        self.seen_address = device.allocate(self._seen.nbytes)
        self._bias_counts = device.pinned(max_batch, np.int32)
        self.bias_counts_address = device.allocate(self._bias_counts.nbytes)
        self._bias_counts.fill(-1)  # not known
        self._addends = device.pinned((max_batch, MAX_BIASED), np.uint64).view(ADDEND)
        self.addends_address = device.allocate(self._addends.nbytes)
        self._uploaded = device.event()
        # For each row of `seen` on the GPU: the history that it stands for, and how many of its tokens.
        self._histories: list[tuple[list[int] | None, int]] = [(None, 0)] * max_batch

    def write(self, batch: Batch, sequences: int, choices: Sequence[Choice], sources: Sequence[int]) -> None:
        """Uploads a step. Filler rows, up to `sequences`, each decode token 0 into the filler page and slot."""
        self._device.wait(self._uploaded)  # the last step may not have read these arrays yet
        try:
            self._write_batch(batch, sequences)
            self._write_choices(choices, lacking=1 if sources else 0)
            self._arrays[SOURCES].fill(-1)
            self._arrays[SOURCES][: len(sources)] = sources
            self._device.upload(self._block_address, self._block)
        finally:
            self._device.record(self._uploaded)

    def forget(self) -> None:
        """After a failed step, with the stream idle. Nothing is known about what is on the GPU."""
        for table in self._tables.values():
            table.fill(-1)
        self._bias_counts.fill(-1)
        self._histories = [(None, 0)] * len(self._histories)

    def _write_batch(self, batch: Batch, sequences: int) -> None:
        tokens = len(batch.token_ids)
        real = len(batch.cached_lengths)
        fillers = sequences - real
        for name, values, padding in (
            (names.INPUT_IDS, batch.token_ids, [0] * fillers),
            (names.POSITION_IDS, batch.position_ids, [0] * fillers),
            (names.CACHED_LENGTHS, batch.cached_lengths, [0] * fillers),
            (names.QUERY_OFFSETS, batch.query_offsets, range(tokens + 1, tokens + fillers + 1)),
            (names.LOGIT_INDICES, batch.logit_indices, range(tokens, tokens + fillers) or [0]),
        ):
            self._arrays[name][: len(values) + len(padding)] = [*values.tolist(), *padding][: len(self._arrays[name])]
        if names.READ_SLOTS in self._arrays:
            for name, slots in (names.READ_SLOTS, batch.read_slots), (names.WRITE_SLOTS, batch.write_slots):
                self._arrays[name][:real] = slots + 1
                self._arrays[name][real:sequences] = FILLER_PAGE

        self._write_table(names.PAGE_TABLE, batch.page_table, sequences)
        if names.WINDOW_PAGE_TABLE in self._tables:
            self._write_table(names.WINDOW_PAGE_TABLE, batch.window_page_table, sequences)

    def _write_table(self, name: str, pages: NDArray[np.int32], sequences: int) -> None:
        uploaded = self._tables[name]
        table = np.full((sequences, pages.shape[1]), FILLER_PAGE, np.int32)
        table[: len(pages)] = pages + 1
        for row in np.flatnonzero((uploaded[:sequences, : table.shape[1]] != table).any(axis=1)).tolist():
            staged = uploaded[row, : table.shape[1]]
            staged[:] = table[row]
            self._device.upload(self.addresses[name] + row * uploaded.strides[0], staged)

    def _write_choices(self, choices: Sequence[Choice], lacking: int) -> None:
        """Each history lacks that many tokens, which the GPU has chosen."""
        self._choices[len(choices) :] = _GREEDY
        counts = [len(each.biased) for each in choices] + [0] * (len(self._bias_counts) - len(choices))
        if counts != self._bias_counts.tolist():
            self._bias_counts[:] = counts
            self._device.upload(self.bias_counts_address, self._bias_counts)
        for row, each in enumerate(choices):
            if len(each.biased):
                self._write_bias(row, each)
            seen_row = self._seen_row(each.history, lacking, choices) if each.repetition_penalty != 1 else -1
            banned = [*each.banned, *[-1] * (MAX_BANNED - len(each.banned))]
            settings = (each.temperature, each.top_p, each.min_p, each.repetition_penalty)
            self._choices[row] = (
                each.seed,
                each.counter,
                min(each.top_k, self._vocab_size),
                *settings,
                seen_row,
                banned,
            )

    def _write_bias(self, row: int, choice: Choice) -> None:
        addends = self._addends[row, : len(choice.biased)]
        addends["token"] = choice.biased
        addends["value"] = choice.biases
        self._device.upload(self.addends_address + row * self._addends.strides[0], addends)

    def _seen_row(self, history: list[int], lacking: int, batch: Sequence[Choice]) -> int:
        owners = [owner for owner, _ in self._histories]
        own = [row for row, owner in enumerate(owners) if owner is history]
        row = (own or [i for i, owner in enumerate(owners) if not any(owner is each.history for each in batch)])[0]
        length = len(history) + lacking
        if not own or self._histories[row][1] != length:
            assert not lacking, "the step that chose the last token has marked it"
            bits = np.zeros(32 * self._seen.shape[1], bool)
            bits[history] = True
            self._seen[row] = np.packbits(bits, bitorder="little").view(np.uint32)
            self._device.upload(self.seen_address + row * self._seen.strides[0], self._seen[row])
        self._histories[row] = (history, length + 1)  # the kernel adds the token that it chooses
        return row
