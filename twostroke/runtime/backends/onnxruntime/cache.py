"""KV caches in both layouts. They start small and grow with use."""

from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import structs

from twostroke.bundle.manifest import DecoderManifest
from twostroke.runtime.backends.onnxruntime.memory import Binding, HostMemory, Memory
from twostroke.runtime.batch import Batch, Limits, PageCopy
from twostroke.runtime.capacity import Budget, plan_capacity


class DenseCache:
    """A row for each page. The graph reads a run of adjacent rows, so pages move to keep a batch together."""

    def __init__(self, manifest: DecoderManifest, limits: Limits, memory: Memory) -> None:
        self.memory = memory
        self._state = manifest.state_of_kind("paged")
        unwindowed = [structs.replace(tensor, window=None) for tensor in manifest.state]  # a row has every token
        budget = budget_of(limits, "Raise cache_bytes, or lower max_length.")
        self.capacity = plan_capacity(unwindowed, memory.entry_bytes, limits, limits.max_length, budget)
        self._moves = 0  # how often a tensor has been replaced
        self._bound = range(0)  # rows
        self._length = 64  # of a row, in tokens
        pages = self.capacity.pages
        self.tensors: list[Any] = [  # in the order of the manifest's state. The last row is for swapping two others.
            memory.zeros(tensor.dense_shape(pages + 1, self._length)) for tensor in self._state
        ]
        self._rows = list(range(pages))  # by page
        self._filled = [0] * (pages + 1)  # tokens, by row

    @property
    def version(self) -> object:
        """It changes whenever the bindings do."""
        return self._moves, self._bound

    def bindings(self) -> list[Binding]:
        rows = self._bound
        return [
            Binding(described, (len(rows), *tensor.shape[1:]), self.memory.address(tensor, rows.start))
            for described, tensor in zip(self._state, self.tensors, strict=True)
        ]

    def place(self, batch: Batch) -> Batch:
        """Makes room for the batch. Returns it as the graph takes it."""
        # Lists, since each call into numpy costs as much as all of this: a step has emptied the CPU's caches.
        pages, cached = [page for (page,) in batch.page_table.tolist()], batch.cached_lengths.tolist()
        new = [stop - start for start, stop in pairwise(batch.query_offsets.tolist())]
        self._reserve(max(cached) + max(new))  # GroupQueryAttention wants room in every row for the longest chunk
        for page, tokens in zip(pages, cached, strict=True):
            self._filled[self._rows[page]] = tokens
        rows = self._gather(pages)
        for row, tokens in zip(rows, new, strict=True):
            self._filled[row] += tokens
        if rows != sorted(rows):
            batch, _ = batch.only(np.argsort(rows).tolist())
        self._bound = range(min(rows), max(rows) + 1)
        return batch

    def copy(self, copy: PageCopy) -> None:
        self._copy_row(self._rows[copy.destination], self._rows[copy.source], copy.tokens)

    def _copy_row(self, destination: int, source: int, tokens: int) -> None:
        for tensor in self.tensors:
            self.memory.copy(tensor, destination, tensor, source, tokens)
        self._filled[destination] = tokens

    def _gather(self, pages: list[int]) -> list[int]:
        """Moves the pages to adjacent rows, and returns the row of each."""
        rows, spare = {self._rows[page] for page in pages}, self.capacity.pages
        run = set(range(min(rows), min(rows) + len(rows)))
        for stray, hole in zip(rows - run, run - rows, strict=True):
            for destination, source in (spare, stray), (stray, hole), (hole, spare):
                self._copy_row(destination, source, self._filled[source])
            self._filled[spare] = 0
            self._rows = [{stray: hole, hole: stray}.get(row, row) for row in self._rows]
        return [self._rows[page] for page in pages]

    def _reserve(self, tokens: int) -> None:
        if tokens <= self._length:
            return
        # If this fails half way, some tensors are larger than the rest. The next step starts it again.
        self._length = 0
        length = max(min(2 * tokens, self.capacity.page_size), tokens, *self._filled)
        for index, old in enumerate(self.tensors):  # one at a time, so that the cache is never held twice
            rows, heads, _, head_size = old.shape
            new = self.memory.zeros((rows, heads, length, head_size))
            for row, filled in enumerate(self._filled):
                self.memory.copy(new, row, old, row, filled)
            self._moves += 1
            self.tensors[index] = new
            self.memory.free(old)
        self._length = length


class PagedCache:
    """Pools of pages on the host, which the graph addresses through the batch's page tables."""

    def __init__(self, manifest: DecoderManifest, limits: Limits) -> None:
        assert manifest.page_size is not None
        self.memory = HostMemory()
        self._state = manifest.state_of_kind("paged")
        budget = budget_of(limits)
        self.capacity = plan_capacity(manifest.state, self.memory.entry_bytes, limits, manifest.page_size, budget)
        self.version = 0
        self.tensors: list[Any] = [self.memory.zeros(each.paged_shape(1, manifest.page_size)) for each in self._state]

    def bindings(self) -> list[Binding]:
        return self.memory.bindings(self._state, self.tensors)

    def place(self, batch: Batch) -> Batch:
        self._reserve(int(batch.page_table.max()) + 1, windowed=False)
        self._reserve(int(batch.window_page_table.max()) + 1, windowed=True)
        return batch

    def copy(self, copy: PageCopy) -> None:
        self._reserve(copy.destination + 1, copy.windowed)
        for described, tensor in zip(self._state, self.tensors, strict=True):
            if self.capacity.is_windowed(described) == copy.windowed:
                tensor[copy.destination, : copy.tokens] = tensor[copy.source, : copy.tokens]

    def _reserve(self, pages: int, windowed: bool) -> None:
        for index, (described, old) in enumerate(zip(self._state, self.tensors, strict=True)):
            if self.capacity.is_windowed(described) == windowed and pages > len(old):
                new: Any = self.memory.zeros((min(2 * pages, self.capacity.rows_of(described)), *old.shape[1:]))
                new[: len(old)] = old
                self.version += 1
                self.tensors[index] = new


def budget_of(limits: Limits, remedy: str = "Raise cache_bytes.") -> Budget | None:
    return None if limits.cache_bytes is None else Budget(limits.cache_bytes, remedy)
