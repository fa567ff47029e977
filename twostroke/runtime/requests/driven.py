"""Decoding in which the caller chooses the tokens."""

from dataclasses import replace

from twostroke.runtime.events import Ready
from twostroke.runtime.requests.base import Logits, Request
from twostroke.runtime.sampling import Scores, check_finite
from twostroke.runtime.scheduler import Scheduler
from twostroke.runtime.sequences import Group, TokenSequence


class Driven(Request):
    """It is Ready whenever each sequence has the logits of its last token, and ends only when it is aborted."""

    def __init__(self, prompts: list[list[int]], salt: bytes | None) -> None:
        sequences = [TokenSequence.of_prompt(prompt, salt) for prompt in prompts]
        super().__init__(Group(sequences, max(map(len, prompts)), seats=len(prompts)))
        self.logits: dict[TokenSequence, Scores] = {}
        self.owner: object = None  # a weak reference, whose callback aborts it

    def advance(self, logits: Logits, scheduler: Scheduler) -> None:
        for sequence, rows in logits.items():
            check_finite(rows)
            self.logits[sequence] = rows[-1].copy()
        if not self.group.has_work:
            self.replies.append(Ready())
            scheduler.notice_pause()

    def append(self, tokens: list[int], scheduler: Scheduler) -> None:
        self.logits.clear()
        for sequence, token in zip(self.group.sequences, tokens, strict=True):
            sequence.logits_from = len(sequence.token_ids)  # if it was set aside, all before may be reused
            sequence.token_ids.append(token)
            self.group.max_tokens = max(self.group.max_tokens, len(sequence.token_ids))
        scheduler.add(self.group)

    def reorder(self, parents: list[int], scheduler: Scheduler) -> None:
        scheduler.reorder(self.group, parents)
        self.replies.append(Ready())

    def enlarged(self, max_tokens: int = 0, seats: int = 0) -> Group:
        """What its group would then be, to ask whether that fits."""
        return replace(
            self.group, max_tokens=max(self.group.max_tokens, max_tokens), seats=max(self.group.seats, seats)
        )
