"""Runs planned steps on a backend, with no scheduler. A lane holds one sequence at a time."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twostroke.errors import TwostrokeError
from twostroke.runtime.batch import Backend, Batch, Limits
from twostroke.runtime.cache import Cache
from twostroke.runtime.sequences import TokenSequence

_PAGES_REACHED = 640  # more than any backend's pool of pages starts with, so that it grows


class Feed(NamedTuple):
    """One lane's share of a step."""

    token_ids: Sequence[int]
    position_ids: Sequence[int] | NDArray[np.integer]
    cached: int  # all that the lane has been fed, or 0 to start another sequence
    logit_indices: Sequence[int]


class Lanes:
    def __init__(self, backend: Backend, limits: Limits) -> None:
        if backend.capacity.seats(limits.max_batch) < limits.max_batch:
            raise TwostrokeError(f"the check needs memory for {limits.max_batch} sequences' states. Free some.")
        self._backend = backend
        self._cache = Cache(backend.capacity, backend.keeps_idle_pages)
        self._sequences = [TokenSequence([], 0, None) for _ in range(limits.max_batch)]
        most_pages = math.ceil(limits.max_length / backend.capacity.page_size)
        # The lanes take pages in turn, so that none has two that are adjacent.
        self._stride = max(limits.max_batch, min(backend.capacity.pages, _PAGES_REACHED) // most_pages)

    def run(self, feeds: Mapping[int, Feed]) -> NDArray[np.float32]:
        """The logits, until the next run."""
        stops = {}
        for lane, feed in feeds.items():
            sequence = self._sequences[lane]
            sequence.cached = feed.cached
            stops[sequence] = feed.cached + len(feed.token_ids)
            pages = math.ceil(stops[sequence] / self._backend.capacity.page_size)
            sequence.pages = array("i", range(lane, self._stride * pages, self._stride))
        self._cache.place(self._sequences, stops)
        chunks = []
        for sequence, feed in zip(stops, feeds.values(), strict=True):
            chunks.append(sequence.chunk(feed.token_ids, feed.cached, feed.logit_indices))
            sequence.cached = stops[sequence]
        positions = np.concatenate([feed.position_ids for feed in feeds.values()], dtype=np.int32)
        return self._backend.run(replace(Batch.pack(chunks), position_ids=positions)).logits
