"""Beam search, with transformers' sequences and scores. A beam that continues twice is a fork."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from twostroke.runtime.options import Options
from twostroke.runtime.processors import apply_processors
from twostroke.runtime.requests.base import Request, Result, Rows
from twostroke.runtime.sampling import (
    NO_TOKEN_LEFT,
    Policy,
    best_indices,
    check_finite,
    constrain,
    failure,
    log_softmax,
)
from twostroke.runtime.scheduler import Group, Scheduler, Sequence
from twostroke.text.stream import TextStream


class _Beam(NamedTuple):
    score: float  # the sum of its tokens' scores
    parent: int
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    text: TextStream | None = None  # how far its text has been read, if there are stop strings to find


class BeamSearch(Request):
    def __init__(self, prompt: list[int], new_tokens: int, options: Options, text: TextStream | None) -> None:
        sequence = Sequence(list(prompt), logits_from=len(prompt) - 1)
        super().__init__(Group([sequence], limit=len(prompt) + new_tokens - 1, width=options.num_beams))
        self._options, self._new_tokens, self._text = options, new_tokens, text
        self._policy = Policy(options, len(prompt), len(prompt) + new_tokens)
        # Enough that num_beams are left even if every beam's best continuations are the end tokens.
        self._considered = max(2, 1 + len(options.end_tokens)) * options.num_beams
        self._beams = [
            _Beam(0.0, 0, text=text if options.stop_strings else None)
        ]  # one for each of the group's sequences
        self._finished: list[tuple[float, _Beam]] = []  # the best first, by length-normalised score

    def results(self) -> list[Result]:
        results = []
        for score, beam in self._finished[: self._options.num_return_sequences]:
            stream = self._text.copy() if self._text else None
            text = stream.read(beam.tokens) if stream else None
            reason = (stream and stream.stopped) or beam.tokens[-1] in self._options.end_tokens
            logprobs = list(beam.logprobs) if self._options.logprobs else None
            results.append(Result(text, list(beam.tokens), "stop" if reason else "length", logprobs, score))
        return results

    def advance(self, rows: Rows, scheduler: Scheduler) -> None:
        options, length, running = self._options, len(self._beams[0].tokens) + 1, []
        ranked = sorted(self._continuations(rows), key=lambda beam: -beam.score)[: self._considered]
        for rank, beam in enumerate(ranked):
            ends = length == self._new_tokens or beam.tokens[-1] in options.end_tokens
            if beam.text and not ends:
                text = beam.text.copy()  # its parent's, which its siblings share
                text.push(beam.tokens[-1], last=False)
                beam = beam._replace(text=text)
                ends = text.stopped
            if not ends:
                running.append(beam)
            elif rank < options.num_beams:
                self._finished.append((beam.score / length**options.length_penalty, beam))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[: options.num_beams]
        self._beams = running[: options.num_beams]
        if not self._beams or not self._may_improve(length):
            if not self._finished:
                raise failure(NO_TOKEN_LEFT)
            self.done = True
            return
        scheduler.reorder(self.group, [beam.parent for beam in self._beams])
        for sequence, beam in zip(self.group.sequences, self._beams, strict=True):
            sequence.token_ids.append(beam.tokens[-1])

    def _continuations(self, rows: Rows) -> Iterator[_Beam]:
        for parent, (sequence, beam) in enumerate(zip(self.group.sequences, self._beams, strict=True)):
            check_finite(rows[sequence])
            logprobs = log_softmax(rows[sequence][-1])
            constrain(scores := logprobs.copy(), self._policy.next_choice(sequence.token_ids))
            scores = apply_processors(self._options.logits_processors, sequence.token_ids, scores)
            if self._options.renormalize_logits:
                scores = log_softmax(scores)
            best = best_indices(scores, min(self._considered, len(scores)))
            for token in best[np.isfinite(scores[best])].tolist():
                total = float(beam.score + scores[token])
                yield _Beam(total, parent, (*beam.tokens, token), (*beam.logprobs, float(logprobs[token])), beam.text)

    def _may_improve(self, length: int) -> bool:
        options = self._options
        if len(self._finished) < options.num_beams:
            return True
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self._new_tokens
        best_possible = float(self._beams[0].score / length**options.length_penalty)
        return options.early_stopping is not True and best_possible > self._finished[-1][0]
