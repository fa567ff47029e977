"""KV caches in host memory, in both layouts. They start small and grow with use."""

import mmap
from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Manifest
from twostroke.errors import TwostrokeError
from twostroke.runtime.batch import Batch, Limits, PageCopy

Tensor = NDArray[np.float32]


class DenseCache:
    """A row for each page. The graph reads a run of adjacent rows, so pages move to keep a batch together."""

    def __init__(self, manifest: Manifest, limits: Limits) -> None:
        self.page_size = limits.max_length
        self.page_count = _page_count(manifest, limits, self.page_size)
        self.moves = 0  # how often a tensor has been replaced
        self.tensors = [  # [rows, kv_heads, capacity, head_size]: each layer's keys, then its values
            _untouched((self.page_count, layer.kv_heads, 64, layer.head_size))
            for layer in manifest.layers
            for _ in "kv"
        ]
        self._rows = list(range(self.page_count))  # by page
        self._filled = [0] * self.page_count  # tokens, by row

    def place(self, batch: Batch) -> tuple[Batch, slice]:
        """Makes room for the batch. Returns it as the graph takes it, and the slice of each tensor to bind."""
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
            batch = batch.reordered(np.argsort(rows))
        return batch, slice(min(rows), max(rows) + 1)

    def copy(self, copy: PageCopy) -> None:
        source, destination = self._rows[copy.source], self._rows[copy.destination]
        for tensor in self.tensors:
            tensor[destination, :, : copy.tokens] = tensor[source, :, : copy.tokens]
        self._filled[destination] = copy.tokens

    def _gather(self, pages: list[int]) -> list[int]:
        """Moves the pages to adjacent rows, and returns the row of each."""
        rows = {self._rows[page] for page in pages}
        run = set(range(min(rows), min(rows) + len(rows)))
        for stray, hole in zip(rows - run, run - rows, strict=True):
            self._swap(stray, hole)
        return [self._rows[page] for page in pages]

    def _swap(self, a: int, b: int) -> None:
        filled_a, filled_b = self._filled[a], self._filled[b]
        for tensor in self.tensors:
            spare = tensor[a, :, :filled_a].copy()
            tensor[a, :, :filled_b] = tensor[b, :, :filled_b]
            tensor[b, :, :filled_a] = spare
        self._filled[a], self._filled[b] = filled_b, filled_a
        self._rows = [{a: b, b: a}.get(row, row) for row in self._rows]

    def _reserve(self, tokens: int) -> None:
        if tokens <= self.tensors[-1].shape[2]:
            return
        for index, old in enumerate(self.tensors):  # one at a time, so that the cache is never held twice
            rows, heads, _, head_size = old.shape
            new = _untouched((rows, heads, 2 * tokens, head_size))
            for row, filled in enumerate(self._filled):
                new[row, :, :filled] = old[row, :, :filled]
            self.moves += 1
            self.tensors[index] = new


class PagedCache:
    """A pool of pages, which the graph addresses through the batch's page table."""

    def __init__(self, manifest: Manifest, limits: Limits) -> None:
        assert manifest.page_size is not None
        self.page_size = manifest.page_size
        self.page_count = _page_count(manifest, limits, self.page_size)
        self.moves = 0  # how often a tensor has been replaced
        self.tensors = [  # [pages, page_size, kv_heads, head_size]: each layer's keys, then its values
            _untouched((1, self.page_size, layer.kv_heads, layer.head_size)) for layer in manifest.layers for _ in "kv"
        ]

    def place(self, batch: Batch) -> tuple[Batch, slice]:
        self._reserve(int(batch.page_table.max()) + 1)
        return batch, slice(None)

    def copy(self, copy: PageCopy) -> None:
        self._reserve(copy.destination + 1)
        for tensor in self.tensors:
            tensor[copy.destination, : copy.tokens] = tensor[copy.source, : copy.tokens]

    def _reserve(self, pages: int) -> None:
        for index, old in enumerate(self.tensors):
            if pages > len(old):
                new = _untouched((min(2 * pages, self.page_count), *old.shape[1:]))
                new[: len(old)] = old
                self.moves += 1
                self.tensors[index] = new


def _page_count(manifest: Manifest, limits: Limits, page_size: int) -> int:
    wanted = limits.max_batch * -(-limits.max_length // page_size)
    if limits.cache_bytes is None:
        return wanted
    page_bytes = 2 * 4 * page_size * sum(layer.kv_heads * layer.head_size for layer in manifest.layers)
    if limits.cache_bytes < page_bytes:
        raise TwostrokeError(
            f"cache_bytes is {limits.cache_bytes:,}, and a page of {page_size:,} tokens takes {page_bytes:,}. "
            f"Raise cache_bytes{'' if manifest.page_size else ', or lower max_length'}."
        )
    return min(wanted, limits.cache_bytes // page_bytes)


def _untouched(shape: Sequence[int]) -> Tensor:
    """Zeros that take memory only where they are written. numpy's own would take it 2 MB at a time."""
    try:
        memory = mmap.mmap(-1, 4 * prod(shape), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise TwostrokeError("there is no memory left for the KV cache. Lower max_batch or max_length.") from error
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.float32).reshape(shape)
