"""Polygraphy runners for both sides. An iteration is one step, and each of its outputs is one row of logits."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from twostroke.bundle.reference import Case, Reference
from twostroke.parity.steps import Span, compared_tokens, row_name
from twostroke.runtime.batch import Backend, Batch, Chunk, Limits

Rows = dict[str, NDArray[np.float32]]


def feed(step: list[Span]) -> dict[str, NDArray[np.int64]]:
    return {"spans": np.array(step, np.int64)}


class _StepRunner(BaseRunner):  # type: ignore[misc]
    def __init__(self, name: str, cases: list[Case]) -> None:
        super().__init__(name=name)
        self._cases = cases

    def get_input_metadata_impl(self) -> Any:
        return TensorMetadata().add("spans", np.dtype(np.int64), (-1, len(Span._fields)))

    def infer_impl(self, feed_dict: dict[str, NDArray[np.int64]]) -> Rows:
        step = [Span(*span) for span in feed_dict["spans"].tolist()]
        rows = [(span.case, token) for span in step for token in compared_tokens(self._cases[span.case], span)]
        start = time.perf_counter()
        logits = self._logits(step, rows)
        self.inference_time = time.perf_counter() - start
        return {row_name(*row): values for row, values in zip(rows, logits, strict=True)}

    def _logits(self, step: list[Span], rows: list[tuple[int, int]]) -> list[NDArray[np.float32]]:
        raise NotImplementedError


class ReferenceRunner(_StepRunner):
    """Answers with the logits that torch gave for each whole sequence, without a cache."""

    def __init__(self, reference: Reference) -> None:
        super().__init__("torch", reference.cases)
        self._reference = reference

    def _logits(self, step: list[Span], rows: list[tuple[int, int]]) -> list[NDArray[np.float32]]:
        return [self._reference.logits[i][self._cases[i].logit_indices.searchsorted(token)] for i, token in rows]


class BackendRunner(_StepRunner):
    """Runs the steps on a backend, whose cache carries each sequence from one to the next."""

    def __init__(self, name: str, open_backend: Callable[[], Backend], cases: list[Case], limits: Limits) -> None:
        super().__init__(name, cases)
        self._open_backend = open_backend
        self._lanes = limits.max_batch
        self._backend: Backend | None = None

    def activate_impl(self) -> None:
        self._backend = self._open_backend()

    def deactivate_impl(self) -> None:
        if self._backend:
            self._backend.close()
        self._backend = None

    def _logits(self, step: list[Span], rows: list[tuple[int, int]]) -> list[NDArray[np.float32]]:
        assert self._backend is not None
        chunks, positions = [], []
        for span in step:
            case = self._cases[span.case]
            # The cases take pages in turn, so that none has two that are adjacent.
            pages = range(span.case % self._lanes, self._lanes * -(-span.stop // self._backend.page_size), self._lanes)
            wanted = [token - span.start for token in compared_tokens(case, span)]
            chunks.append(Chunk(case.token_ids[span.start : span.stop].tolist(), span.start, pages, wanted))
            positions.append(case.position_ids[span.start : span.stop])
        return list(self._backend.forward(replace(Batch.pack(chunks), position_ids=np.concatenate(positions))).copy())
