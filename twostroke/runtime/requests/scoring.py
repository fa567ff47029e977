"""The logits of every token of a prompt."""

import numpy as np

from twostroke.errors import RequestError
from twostroke.runtime.requests.base import Request, Rows
from twostroke.runtime.sampling import check_finite
from twostroke.runtime.scheduler import Group, Scheduler, Sequence


class Scoring(Request):
    def __init__(self, prompt: list[int], vocab_size: int) -> None:
        super().__init__(Group([Sequence(prompt, logits_from=0)], limit=len(prompt)))
        try:
            self.logits = np.empty((len(prompt), vocab_size), np.float32)
        except MemoryError:
            raise RequestError(f"there is no memory for the logits of {len(prompt):,} tokens. Give fewer.") from None

    def advance(self, rows: Rows, scheduler: Scheduler) -> None:
        ((sequence, logits),) = rows.items()
        check_finite(logits)
        self.logits[sequence.cached - len(logits) : sequence.cached] = logits
        self.done = not sequence.pending
