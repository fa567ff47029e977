"""Decoding in which the caller chooses the tokens."""

import threading
import weakref
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Many
from contextlib import contextmanager
from typing import Self

import numpy as np

from twostroke.errors import RequestError, brief
from twostroke.runtime.engine import Engine
from twostroke.runtime.prompts import is_integer, plain
from twostroke.runtime.requests.base import Request, Rows
from twostroke.runtime.sampling import Scores, check_finite
from twostroke.runtime.scheduler import Group, Scheduler, Sequence


class _Driven(Request):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.logits: dict[Sequence, Scores] = {}

    def advance(self, rows: Rows, scheduler: Scheduler) -> None:
        for sequence, logits in rows.items():
            check_finite(logits)
            self.logits[sequence] = logits[-1].copy()


class State:
    """Rows in the cache, which are held until `close`. `logits` is [rows, vocab], for each row's last token."""

    def __init__(
        self, engine: Engine, prompts: list[list[int]], limit: int, check: Callable[[object], list[int]]
    ) -> None:
        self._engine, self._check_tokens, self._limit = engine, check, limit
        sequences = [Sequence(prompt, logits_from=len(prompt) - 1) for prompt in prompts]
        self._request = _Driven(Group(sequences, max(map(len, prompts)), width=len(prompts)))
        engine.submit([self._request])
        self.close = weakref.finalize(self, engine.cancel, [self._request])
        self.logits = self._run()

    @property
    def token_ids(self) -> list[list[int]]:
        """Each row's tokens so far, its prompt included."""
        return [list(sequence.token_ids) for sequence in self._request.group.sequences]

    def step(self, tokens: Many[int]) -> Scores:
        """Appends one token to each row, and returns the new `logits`."""
        checked, group = self._check_tokens(tokens), self._request.group
        with self._turn():
            if len(checked) != len(group.sequences):
                raise RequestError(
                    f"step takes one token for each of the {len(group.sequences)} rows, not {len(checked)}."
                )
            longest = max((len(sequence.token_ids) for sequence in group.sequences), default=0)
            if longest >= self._limit:
                raise RequestError(f"a row holds {longest:,} tokens, which is its limit. Drop it with reorder.")
            # Nobody knows how long the rows will get, so they reserve the cache as they go.
            self._engine.scheduler.enlarge(group, longest + 1, group.width)
            self._request.logits.clear()
            for sequence, token in zip(group.sequences, checked, strict=True):
                sequence.token_ids.append(token)
        self.logits = self._run()
        return self.logits

    def reorder(self, rows: Many[int]) -> None:
        """Makes row i what row `rows[i]` was. Rows may be left out or repeated, and nothing is computed again."""
        order, count = plain(rows), len(self.logits)
        if not isinstance(order, list) or not all(is_integer(row) and 0 <= row < count for row in order):
            raise RequestError(f"reorder takes a list of rows from 0 to {count - 1}, not {brief(rows)}.")
        with self._turn():
            self._engine.scheduler.reorder(self._request.group, order)
        self.logits = self.logits[order]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._engine.turn():
            if self._request.done or not self.close.alive:
                raise RequestError("this state is closed, or a step has failed. Call prefill again.")
            self._request.thread = threading.get_ident()
            yield

    def _run(self) -> Scores:
        request = self._request
        try:
            self._engine.run_until(request, lambda: len(request.logits) == len(request.group.sequences))
        except BaseException:
            self.close()
            raise
        rows = [request.logits[sequence] for sequence in request.group.sequences]
        return np.stack(rows) if rows else self.logits
