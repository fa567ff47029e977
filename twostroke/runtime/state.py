"""The caller's side of a loop that it drives itself."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

import numpy as np

from twostroke.errors import RequestError, brief
from twostroke.runtime.closable import Closable
from twostroke.runtime.engine import Engine
from twostroke.runtime.events import Reply
from twostroke.runtime.prompts import is_integer, plain
from twostroke.runtime.requests.driven import Driven
from twostroke.runtime.sampling import Scores
from twostroke.runtime.worker import Add, Drive, Message


class State(Closable):
    """Sequences in the cache, until `close`. `logits` is [rows, vocab], with a row for each one's last token."""

    def __init__(self, engine: Engine, request: Driven, max_length: int, check: Callable[[object], list[int]]) -> None:
        self._engine = engine
        self._request = request
        self._max_length = max_length
        self._check_tokens = check
        self._replies: SimpleQueue[Reply] = SimpleQueue()
        self._one_at_a_time = threading.RLock()
        self._is_closed = False
        self._abort = engine.aborter([request])
        engine.check_fits(request.group)
        request.post = self._replies.put
        request.owner = weakref.ref(self, self._abort)
        self._ask(Add([request]))
        self.logits = self._stacked()

    @property
    def token_ids(self) -> list[list[int]]:
        """Each row's tokens so far, its prompt included."""
        return [list(sequence.token_ids) for sequence in self._request.group.sequences]

    def step(self, tokens: Sequence[int]) -> Scores:
        """Appends one token to each row, and returns the new `logits`."""
        self._engine.check_process()
        checked = self._check_tokens(tokens)
        with self._one_at_a_time:
            self._check_is_open()
            lengths = [len(sequence.token_ids) for sequence in self._request.group.sequences]
            if len(checked) != len(lengths):
                raise RequestError(f"step takes one token for each of the {len(lengths)} rows, not {len(checked)}.")
            if not lengths:
                return self.logits
            if max(lengths) >= self._max_length:
                raise RequestError(f"a row holds {max(lengths):,} tokens, which is its limit. Drop it with reorder.")
            self._engine.check_fits(self._request.enlarged(max_tokens=max(lengths) + 1))
            self._ask(Drive(self._request, partial(self._request.append, checked)))
            self.logits = self._stacked()
            return self.logits

    def reorder(self, rows: Sequence[int]) -> None:
        """Makes row i what row `rows[i]` was. Rows may be left out or repeated, and nothing is computed again."""
        self._engine.check_process()
        order = plain(rows)
        with self._one_at_a_time:
            self._check_is_open()
            count = len(self.logits)
            if not isinstance(order, list) or not all(is_integer(row) and 0 <= row < count for row in order):
                raise RequestError(f"reorder takes a list of rows from 0 to {count - 1}, not {brief(rows)}.")
            self._engine.check_fits(self._request.enlarged(seats=len(order)))
            self._ask(Drive(self._request, partial(self._request.reorder, order)))
            self.logits = self.logits[order]

    def close(self) -> None:
        self._is_closed = True
        self._abort()

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise RequestError("this state is closed, or a step has failed. Call prefill again.")

    def _ask(self, message: Message) -> None:
        try:
            self._engine.send(message)
            self._engine.receive(self._replies)
        except BaseException:
            self.close()
            raise

    def _stacked(self) -> Scores:
        return np.stack([self._request.logits[sequence] for sequence in self._request.group.sequences])
