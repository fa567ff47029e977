"""KV caches in both layouts. They start small and grow with use."""

from itertools import pairwise
from typing import Any

import numpy as np

from twostroke.bundle.manifest import DecoderManifest
from twostroke.errors import TwostrokeError
from twostroke.runtime.backends.onnxruntime.memory import Memory
from twostroke.runtime.batch import Batch, Limits, PageCopy


class DenseCache:
    """A row for each page. The graph reads a run of adjacent rows, so pages move to keep a batch together."""

    def __init__(self, manifest: DecoderManifest, limits: Limits, memory: Memory) -> None:
        self.memory = memory
        self.page_size = limits.max_length
        self.page_count = count_pages(manifest, limits, self.page_size, memory)
        self.moves = 0  # how often a tensor has been replaced
        self._capacity = 64
        self.tensors: list[Any] = [  # in the order of the manifest's state. The last row is for swapping two others.
            memory.zeros(tensor.dense_shape(self.page_count + 1, self._capacity)) for tensor in manifest.state
        ]
        self._rows = list(range(self.page_count))  # by page
        self._filled = [0] * (self.page_count + 1)  # tokens, by row

    def place(self, batch: Batch) -> tuple[Batch, range]:
        """Makes room for the batch. Returns it as the graph takes it, and the rows of each tensor to bind."""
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
        return batch, range(min(rows), max(rows) + 1)

    def copy(self, copy: PageCopy) -> None:
        self._copy_row(self._rows[copy.destination], self._rows[copy.source], copy.tokens)

    def _copy_row(self, destination: int, source: int, tokens: int) -> None:
        for tensor in self.tensors:
            self.memory.copy(tensor, destination, tensor, source, tokens)
        self._filled[destination] = tokens

    def _gather(self, pages: list[int]) -> list[int]:
        """Moves the pages to adjacent rows, and returns the row of each."""
        rows, spare = {self._rows[page] for page in pages}, self.page_count
        run = set(range(min(rows), min(rows) + len(rows)))
        for stray, hole in zip(rows - run, run - rows, strict=True):
            for destination, source in (spare, stray), (stray, hole), (hole, spare):
                self._copy_row(destination, source, self._filled[source])
            self._filled[spare] = 0
            self._rows = [{stray: hole, hole: stray}.get(row, row) for row in self._rows]
        return [self._rows[page] for page in pages]

    def _reserve(self, tokens: int) -> None:
        if tokens <= self._capacity:
            return
        # If this fails half way, some tensors are larger than the rest. The next step starts it again.
        self._capacity, capacity = 0, max(min(2 * tokens, self.page_size), tokens, *self._filled)
        for index, old in enumerate(self.tensors):  # one at a time, so that the cache is never held twice
            rows, heads, _, head_size = old.shape
            new = self.memory.zeros((rows, heads, capacity, head_size))
            for row, filled in enumerate(self._filled):
                self.memory.copy(new, row, old, row, filled)
            self.moves += 1
            self.tensors[index] = new
            self.memory.free(old)
        self._capacity = capacity


class PagedCache:
    """A pool of pages on the host, which the graph addresses through the batch's page table."""

    def __init__(self, manifest: DecoderManifest, limits: Limits, memory: Memory) -> None:
        assert manifest.page_size is not None
        self.memory = memory
        self.page_size = manifest.page_size
        self.page_count = count_pages(manifest, limits, self.page_size, memory)
        self.moves = 0
        self.tensors: list[Any] = [memory.zeros(tensor.paged_shape(1, self.page_size)) for tensor in manifest.state]

    def place(self, batch: Batch) -> tuple[Batch, range]:
        self._reserve(int(batch.page_table.max()) + 1)
        return batch, range(min(map(len, self.tensors)))

    def copy(self, copy: PageCopy) -> None:
        self._reserve(copy.destination + 1)
        for tensor in self.tensors:
            tensor[copy.destination, : copy.tokens] = tensor[copy.source, : copy.tokens]

    def _reserve(self, pages: int) -> None:
        for index, old in enumerate(self.tensors):
            if pages > len(old):
                new: Any = self.memory.zeros((min(2 * pages, self.page_count), *old.shape[1:]))
                new[: len(old)] = old
                self.moves += 1
                self.tensors[index] = new


def count_pages(manifest: DecoderManifest, limits: Limits, page_size: int, memory: Memory) -> int:
    wanted = limits.max_batch * -(-limits.max_length // page_size)
    if limits.cache_bytes is None:
        return wanted
    page_bytes = memory.item_size * page_size * sum(tensor.entry_size for tensor in manifest.state)
    if limits.cache_bytes < page_bytes:
        raise TwostrokeError(
            f"cache_bytes is {limits.cache_bytes:,}, and a page of {page_size:,} tokens takes {page_bytes:,}. "
            f"Raise cache_bytes{'' if manifest.page_size else ', or lower max_length'}."
        )
    return min(wanted, limits.cache_bytes // page_bytes)
