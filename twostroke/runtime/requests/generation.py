"""New tokens after a prompt, until an end token, a stop string or the length limit."""

import json

from twostroke.runtime.events import Alternatives, Event, FinishReason, Result, ToolCallPiece, Usage
from twostroke.runtime.json_schema import JsonDocument
from twostroke.runtime.options import Options
from twostroke.runtime.processors import apply_processors
from twostroke.runtime.requests.base import Logits, Request
from twostroke.runtime.sampling import (
    Choice,
    Policy,
    Scores,
    alternatives,
    check_finite,
    checked,
    constrain,
    log_softmax,
    pick,
)
from twostroke.runtime.scheduler import Scheduler
from twostroke.runtime.sequences import Group, TokenSequence
from twostroke.runtime.speculation import Guesser, Question
from twostroke.text.replies.stream import ReplyStream
from twostroke.text.stream import TextSink


class Generation(Request):
    """With a guesser, its guesses run beside the last token, and each is kept if it is the token that is chosen there.

    A choice depends only on the logits, the seed and the index. So guessing changes no output, sampled or not.
    """

    def __init__(
        self,
        sequence: TokenSequence,
        new_tokens: int,
        options: Options,
        text: TextSink | None = None,
        guesser: Guesser | None = None,
        document: JsonDocument | None = None,
    ) -> None:
        self._prompt_length = len(sequence.token_ids)
        self._final_length = self._prompt_length + new_tokens
        # The last new token is never fed back, so it takes no cache.
        super().__init__(Group([sequence], max_tokens=self._final_length - 1))
        self.guesser = guesser
        self.stream_index: int | None = None  # if it is streamed
        self._sequence = sequence
        self._options = options
        self._policy = Policy(options, self._prompt_length, self._final_length)
        self._text = text
        self._document = document  # `text` pushes each token to it
        self._reply = text if isinstance(text, ReplyStream) else None
        self._text_may_stop = bool(options.stop_strings or document or self._reply)
        self._streamed_calls = 0
        self._needs_logits = bool(options.wants_logprobs or options.logits_processors or guesser or self._document)
        self._pieces: list[str] = []  # one for each new token that has been read as text
        self._logprobs: list[float] = []
        self._top_logprobs: list[Alternatives] = []
        self._finish_reason: FinishReason | None = None

    def results(self) -> list[Result]:
        assert self._finish_reason is not None
        self._read_text(last=True)
        result = Result(
            text="".join(self._pieces) if self._text else None,
            token_ids=self._sequence.token_ids[self._prompt_length :],
            finish_reason=self._finish_reason,
            logprobs=self._logprobs if self._options.wants_logprobs else None,
            top_logprobs=self._top_logprobs if self._options.top_logprobs else None,
            usage=self._usage(),
            reasoning="".join(self._reply.reasoning) if self._reply else "",
            tool_calls=self._reply.tool_calls if self._reply else [],
        )
        return [result]

    def choice(self) -> Choice | None:
        return None if self._needs_logits else self._policy.next_choice(self._sequence.token_ids)

    def choice_ahead(self) -> Choice | None:
        return self._policy.choice_ahead(self._sequence.token_ids)

    def question(self) -> Question:
        token_ids = self._sequence.token_ids
        # A wrong guess sets a recurrent state back. It then catches up in a step with no guesses.
        is_behind = self._sequence.pending > 1
        room = 0 if is_behind else self._final_length - len(token_ids) - 1
        return Question(token_ids, room, asker=self._sequence)

    def advance(self, logits: Logits, scheduler: Scheduler) -> None:
        sequence = self._sequence
        rows = logits[sequence]
        known = sequence.cached - len(rows) + 1
        guesses = sequence.token_ids[known:]
        del sequence.token_ids[known:]
        try:
            for row, guess in zip(rows, [*guesses, None], strict=False):
                token = self._choose(row)
                self.accept(token)
                if self.done or token != guess:
                    break
        finally:  # or a state that has seen wrong guesses would be kept as that of the chosen tokens
            if guesses:
                scheduler.cache.truncate(sequence, len(sequence.token_ids) - 1)

    def accept(self, token: int) -> None:
        self._sequence.token_ids.append(checked(token))
        is_streamed = self.stream_index is not None
        # Inside a document, an end token that is not special is text like any other.
        stopped = token in self._options.end_tokens and not self._document
        last = stopped or len(self._sequence.token_ids) == self._final_length
        if self._text and (is_streamed or self._text_may_stop):
            self._read_text(last)
            stopped = stopped or self._text.stopped
        if stopped or last:
            self._finish_reason = "stop" if stopped else "length"
        if is_streamed:
            self.replies.append(self._event(token))
        if self._finish_reason:
            self.finish()

    def _choose(self, logits: Scores) -> int:
        choice = self._policy.next_choice(self._sequence.token_ids)
        if self._needs_logits:
            check_finite(logits)  # before anything can mask a NaN
        logprobs = log_softmax(logits) if self._options.wants_logprobs else None
        constrain(logits, choice)
        logits = apply_processors(self._options.logits_processors, choice.history, logits)
        if self._document:
            self._document.mask(logits)
        token = checked(pick(logits, choice))
        if logprobs is not None:
            self._logprobs.append(float(logprobs[token]))
            if self._options.top_logprobs:
                self._top_logprobs.append(alternatives(logprobs, self._options.top_logprobs))
        return token

    def _read_text(self, last: bool) -> None:
        unread = self._sequence.token_ids[self._prompt_length + len(self._pieces) :]
        for count, token in enumerate(unread, 1):
            self._pieces.append(self._text.push(token, last and count == len(unread)) if self._text else "")

    def _event(self, token: int) -> Event:
        return Event(
            token_id=token,
            text=self._pieces[-1] if self._text else "",
            logprob=self._logprobs[-1] if self._logprobs else None,
            top_logprobs=self._top_logprobs[-1] if self._top_logprobs else None,
            finish_reason=self._finish_reason,
            usage=self._usage() if self._finish_reason else None,
            index=self.stream_index or 0,
            reasoning=self._reply.reasoning[-1] if self._reply else "",
            tool_calls=self._new_calls(self._reply) if self._reply else (),
        )

    def _new_calls(self, reply: ReplyStream) -> tuple[ToolCallPiece, ...]:
        pieces = []
        for index in range(self._streamed_calls, len(reply.tool_calls)):
            call = reply.tool_calls[index]
            pieces.append(ToolCallPiece(index, call.name, json.dumps(call.arguments, ensure_ascii=False)))
        self._streamed_calls = len(reply.tool_calls)
        return tuple(pieces)

    def _usage(self) -> Usage:
        new_tokens = len(self._sequence.token_ids) - self._prompt_length
        reasoning_tokens = self._reply.reasoning_tokens if self._reply else 0
        return Usage(self._prompt_length, new_tokens, self.group.reused_tokens or 0, reasoning_tokens)
