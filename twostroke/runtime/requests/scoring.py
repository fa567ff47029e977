"""What the model makes of every token of a prompt."""

from abc import abstractmethod

import numpy as np

from twostroke.errors import RequestError
from twostroke.runtime.events import Alternatives, Score
from twostroke.runtime.requests.base import Logits, Request
from twostroke.runtime.sampling import Scores, alternatives, check_finite, log_softmax
from twostroke.runtime.scheduler import Scheduler
from twostroke.runtime.sequences import Group, TokenSequence


class _WholePrompt(Request):
    def __init__(self, prompt: list[int], salt: bytes | None) -> None:
        super().__init__(Group([TokenSequence(prompt, 0, salt)], max_tokens=len(prompt)))

    def advance(self, logits: Logits, scheduler: Scheduler) -> None:
        ((sequence, rows),) = logits.items()
        check_finite(rows)
        self._take(sequence.cached - len(rows), rows)
        if not sequence.pending:
            self.finish()

    @abstractmethod
    def _take(self, start: int, rows: Scores) -> None: ...


class Forward(_WholePrompt):
    """Keeps the logits."""

    def __init__(self, prompt: list[int], salt: bytes | None, vocab_size: int) -> None:
        super().__init__(prompt, salt)
        try:
            self.logits = np.empty((len(prompt), vocab_size), np.float32)
        except MemoryError:
            raise RequestError(f"there is no memory for the logits of {len(prompt):,} tokens. Use score.") from None

    def _take(self, start: int, rows: Scores) -> None:
        self.logits[start : start + len(rows)] = rows


class Scoring(_WholePrompt):
    """Keeps each token's log-probability, and lets each chunk's logits go."""

    def __init__(self, prompt: list[int], salt: bytes | None, top_logprobs: int) -> None:
        super().__init__(prompt, salt)
        self._prompt = prompt
        self._count = top_logprobs
        self._logprobs: list[float] = []
        self._top_logprobs: list[Alternatives] = []

    def result(self) -> Score:
        return Score(self._prompt, self._logprobs, self._top_logprobs if self._count else None)

    def _take(self, start: int, rows: Scores) -> None:
        following = self._prompt[start + 1 : start + 1 + len(rows)]
        for row, token in zip(rows, following, strict=False):  # nothing follows the last
            logprobs = log_softmax(row)
            self._logprobs.append(float(logprobs[token]))
            if self._count:
                self._top_logprobs.append(alternatives(logprobs, self._count))
