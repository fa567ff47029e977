"""What a caller wants from the loop: each kind of request turns logits into progress."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from twostroke.runtime.options import Options
from twostroke.runtime.sampling import Choice, Policy, check_finite, checked, choose
from twostroke.runtime.scheduler import Sequence
from twostroke.runtime.text import TextStream

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Result:
    text: str | None  # None when the bundle has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one was produced
    finish_reason: FinishReason


class Request(ABC):
    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.done = False
        self.error: Exception | None = None

    @abstractmethod
    def advance(self, logits: NDArray[np.float32]) -> None:
        """Takes the [rows, vocab] logits that a step gave this request's sequence."""

    def choice(self) -> Choice | None:
        """How to choose its next token, if that token is all that it needs. The backend may then keep the logits."""
        return None

    def accept(self, token: int) -> None:
        """Takes the result of `choice`, in place of `advance`."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done = True


class Scoring(Request):
    """The logits of every token of a prompt."""

    def __init__(self, prompt: list[int], vocab_size: int) -> None:
        super().__init__(Sequence(prompt, limit=len(prompt), logits_from=0))
        self.logits = np.empty((len(prompt), vocab_size), np.float32)

    def advance(self, logits: NDArray[np.float32]) -> None:
        check_finite(logits)
        stop = self.sequence.cached
        self.logits[stop - len(logits) : stop] = logits
        self.done = not self.sequence.pending


class Generation(Request):
    """New tokens after a prompt, until an end token, a stop string or the length limit."""

    def __init__(self, prompt: list[int], new_tokens: int, options: Options, text: TextStream | None) -> None:
        # The last new token is never fed back, so it takes no cache.
        super().__init__(Sequence(list(prompt), limit=len(prompt) + new_tokens - 1, logits_from=len(prompt) - 1))
        self.pieces: deque[str] = deque()  # text that is final and that no stream has taken yet
        self._prompt_length = len(prompt)
        self._final_length = len(prompt) + new_tokens
        self._end_tokens = options.end_tokens
        self._policy = Policy(options, self._prompt_length, self._final_length)
        self._text = text
        self._unread = self._prompt_length  # the first token that the text has not been given
        self.follows_text = bool(options.stop_strings)  # otherwise the text is decoded once, at the end
        self._finish_reason: FinishReason = "length"

    def result(self) -> Result:
        text = "".join(self.pieces) if self._text else None
        return Result(text, self.sequence.token_ids[self._prompt_length :], self._finish_reason)

    def choice(self) -> Choice:
        return self._policy.next_choice(self.sequence.token_ids)

    def advance(self, logits: NDArray[np.float32]) -> None:
        self.accept(choose(logits[-1], self.choice()))

    def accept(self, token: int) -> None:
        token_ids = self.sequence.token_ids
        token_ids.append(checked(token))
        stopped = token in self._end_tokens
        last = stopped or len(token_ids) == self._final_length
        if self._text and (last or self.follows_text):
            for index in range(self._unread, len(token_ids)):
                if piece := self._text.push(token_ids[index], last and index == len(token_ids) - 1):
                    self.pieces.append(piece)
            self._unread = len(token_ids)
            stopped |= self._text.stopped
        if stopped:
            self._finish_reason = "stop"
        self.done = stopped or last
