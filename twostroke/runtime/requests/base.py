"""What the loop knows of a request."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from twostroke.runtime.sampling import Choice, Scores
from twostroke.runtime.scheduler import Group, Scheduler, Sequence

FinishReason = Literal["stop", "length"]
Rows = dict[Sequence, Scores]  # [rows, vocab] for each sequence that got logits in a step, valid until the next


@dataclass(frozen=True)
class Result:
    text: str | None  # None when the bundle has no tokenizer
    token_ids: list[int]  # the new ones, with the end token if one was produced
    finish_reason: FinishReason
    logprobs: list[float] | None = None  # the model's own, for each new token, if they were asked for
    score: float | None = None  # a beam's, as transformers' sequences_scores


class Request(ABC):
    def __init__(self, group: Group) -> None:
        self.group = group
        self.thread = threading.get_ident()
        self.is_awaited = self.done = False
        self.error: Exception | None = None

    @abstractmethod
    def advance(self, rows: Rows, scheduler: Scheduler) -> None: ...

    def choice(self) -> Choice | None:
        """How to choose its next token, if that token is all that it needs. The backend may then keep the logits."""
        return None

    def accept(self, token: int) -> None:
        """Takes the result of `choice`, in place of `advance`."""
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        self.error = error
        self.done = True
