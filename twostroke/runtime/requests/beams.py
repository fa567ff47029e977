"""Beam search, with transformers' sequences and scores. A beam that continues twice is a fork."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from twostroke.runtime.events import Alternatives, Result, Usage
from twostroke.runtime.options import Options
from twostroke.runtime.processors import apply_processors
from twostroke.runtime.requests.base import Logits, Request
from twostroke.runtime.sampling import (
    NO_TOKEN_LEFT,
    Policy,
    alternatives,
    best_indices,
    check_finite,
    constrain,
    failure,
    log_softmax,
)
from twostroke.runtime.scheduler import Scheduler
from twostroke.runtime.sequences import Group, TokenSequence
from twostroke.text.replies.stream import ReplyStream
from twostroke.text.stream import TextStream, read_all


class _Beam(NamedTuple):
    score: float  # the sum of its tokens' scores
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    top_logprobs: tuple[Alternatives, ...] = ()
    text: TextStream | None = None  # how far its text has been read, if there are stop strings to find


class _Candidate(NamedTuple):
    score: float
    parent: int
    token: int
    logprob: float
    top_logprobs: Alternatives


class BeamSearch(Request):
    def __init__(
        self,
        sequence: TokenSequence,
        new_tokens: int,
        options: Options,
        text: TextStream | None,
        new_reply: Callable[[], ReplyStream] | None = None,
    ) -> None:
        self._prompt_length = len(sequence.token_ids)
        final_length = self._prompt_length + new_tokens
        super().__init__(Group([sequence], final_length - 1, options.num_beams, shared_prompt=self._prompt_length))
        self._options = options
        self._new_tokens = new_tokens
        self._text = text
        self._new_reply = new_reply
        self._policy = Policy(options, self._prompt_length, final_length)
        # Enough that num_beams are left even if every beam's best continuations are the end tokens.
        self._considered = max(2, 1 + len(options.end_tokens)) * options.num_beams
        self._beams: list[_Beam] = []  # one for each of the group's sequences
        self._finished: list[tuple[float, _Beam]] = []  # the best first, by length-normalised score

    def results(self) -> list[Result]:
        return [self._result(score, beam) for score, beam in self._finished[: self._options.num_return_sequences]]

    def advance(self, logits: Logits, scheduler: Scheduler) -> None:
        options = self._options
        length = len(self.group.sequences[0].token_ids) - self._prompt_length + 1
        if length == 1:  # also after it was set aside
            self._beams = [_Beam(0.0, text=self._text if options.stop_strings else None)]
            self._finished = []
        ranked = sorted(self._candidates(logits), key=lambda candidate: -candidate.score)[: self._considered]
        beams: list[_Beam] = []
        parents = []
        for rank, candidate in enumerate(ranked):
            beam = _extended(self._beams[candidate.parent], candidate)
            met_a_stop = beam.text is not None and beam.text.stopped
            if length == self._new_tokens or candidate.token in options.end_tokens or met_a_stop:
                if rank < options.num_beams:
                    self._finished.append((beam.score / length**options.length_penalty, beam))
            elif len(beams) < options.num_beams:
                beams.append(beam)
                parents.append(candidate.parent)
        self._finished = sorted(self._finished, key=lambda each: -each[0])[: options.num_beams]
        self._beams = beams
        if not self._beams or not self._may_improve(length):
            if not self._finished:
                raise failure(NO_TOKEN_LEFT)
            self.finish()
            return
        scheduler.reorder(self.group, parents)
        for sequence, beam in zip(self.group.sequences, self._beams, strict=True):
            sequence.token_ids.append(beam.tokens[-1])

    def _candidates(self, logits: Logits) -> Iterator[_Candidate]:
        for parent, (sequence, beam) in enumerate(zip(self.group.sequences, self._beams, strict=True)):
            check_finite(logits[sequence])
            logprobs = log_softmax(logits[sequence][-1])
            top_logprobs = alternatives(logprobs, self._options.top_logprobs)
            scores = logprobs.copy()
            constrain(scores, self._policy.next_choice(sequence.token_ids))
            scores = apply_processors(self._options.logits_processors, sequence.token_ids, scores)
            if self._options.renormalize_logits:
                scores = log_softmax(scores)
            best = best_indices(scores, min(self._considered, len(scores)))
            for token in best[np.isfinite(scores[best])].tolist():
                yield _Candidate(float(beam.score + scores[token]), parent, token, float(logprobs[token]), top_logprobs)

    def _result(self, score: float, beam: _Beam) -> Result:
        reply = self._new_reply() if self._new_reply else None
        stream = reply or (self._text.copy() if self._text else None)
        text = read_all(stream, beam.tokens) if stream else None
        reasoning_tokens = reply.reasoning_tokens if reply else 0
        stopped = (stream and stream.stopped) or beam.tokens[-1] in self._options.end_tokens
        return Result(
            text=text,
            token_ids=list(beam.tokens),
            finish_reason="stop" if stopped else "length",
            logprobs=list(beam.logprobs) if self._options.wants_logprobs else None,
            score=score,
            top_logprobs=list(beam.top_logprobs) if self._options.top_logprobs else None,
            usage=Usage(self._prompt_length, len(beam.tokens), self.group.reused_tokens or 0, reasoning_tokens),
            reasoning="".join(reply.reasoning) if reply else "",
            tool_calls=reply.tool_calls if reply else [],
        )

    def _may_improve(self, length: int) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self._new_tokens
        best_possible = float(self._beams[0].score / length**options.length_penalty)
        return options.early_stopping is not True and best_possible > self._finished[-1][0]


def _extended(beam: _Beam, candidate: _Candidate) -> _Beam:
    text = None
    if beam.text:
        text = beam.text.copy()
        text.push(candidate.token, last=False)
    tokens = (*beam.tokens, candidate.token)
    logprobs = (*beam.logprobs, candidate.logprob)
    return _Beam(candidate.score, tokens, logprobs, (*beam.top_logprobs, candidate.top_logprobs), text)
