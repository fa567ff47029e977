"""New tokens after a prompt, until an end token, a stop string or the length limit."""

from collections import deque
from collections.abc import Callable

from twostroke.runtime.json_schema import JsonDocument
from twostroke.runtime.options import Options
from twostroke.runtime.pages import Scope
from twostroke.runtime.processors import apply_processors
from twostroke.runtime.requests.base import FinishReason, Request, Result, Rows
from twostroke.runtime.sampling import Choice, Policy, Scores, check_finite, checked, constrain, log_softmax, pick
from twostroke.runtime.scheduler import Group, Scheduler, Sequence
from twostroke.text.stream import TextSink

Proposer = Callable[[list[int], int], list[int]]  # from the tokens so far, at most this many guesses at the next


class Generation(Request):
    """With a proposer, its guesses run beside the last token, and each is kept if it is the token that is chosen there.

    A choice depends only on the logits, the seed and the index. So guessing never changes the output, sampled or not.
    """

    def __init__(
        self,
        prompt: list[int],
        new_tokens: int,
        options: Options,
        text: TextSink | None,
        proposer: Proposer | None = None,
        scope: Scope | None = None,
    ) -> None:
        self._sequence = Sequence(list(prompt), logits_from=len(prompt) - 1, scope=scope)
        # The last new token is never fed back, so it takes no cache.
        super().__init__(Group([self._sequence], limit=len(prompt) + new_tokens - 1))
        self.pieces: deque[str] = deque()  # text that is final and that no stream has taken yet
        self._document = text if isinstance(text, JsonDocument) else None
        # Otherwise the text is decoded once, at the end.
        self.follows_text = bool(options.stop_strings or self._document)
        self._options, self._text, self._proposer = options, text, proposer
        self._prompt_length = self._unread = len(prompt)
        self._final_length = len(prompt) + new_tokens
        self._policy = Policy(options, self._prompt_length, self._final_length)
        self._needs_logits = bool(options.logprobs or options.logits_processors or proposer or self._document)
        self._logprobs: list[float] = []
        self._finish_reason: FinishReason = "length"

    def results(self) -> list[Result]:
        text = "".join(self.pieces) if self._text else None
        new = self._sequence.token_ids[self._prompt_length :]
        return [Result(text, new, self._finish_reason, self._logprobs if self._options.logprobs else None)]

    def choice(self) -> Choice | None:
        return None if self._needs_logits else self._policy.next_choice(self._sequence.token_ids)

    def advance(self, rows: Rows, scheduler: Scheduler) -> None:
        sequence = self._sequence
        token_ids, known = sequence.token_ids, sequence.cached - len(rows[sequence]) + 1
        guesses = token_ids[known:]
        del token_ids[known:]
        for logits, guess in zip(rows[sequence], [*guesses, None], strict=False):
            self.accept(self._choose(logits))
            if self.done or token_ids[-1] != guess:
                break
        if guesses:
            scheduler.truncate(sequence, len(token_ids) - 1)
        if self._proposer and not self.done:
            token_ids += self._proposer(token_ids, self._final_length - len(token_ids) - 1)

    def accept(self, token: int) -> None:
        token_ids = self._sequence.token_ids
        token_ids.append(checked(token))
        # Inside a document, an end token that is not special is text like any other.
        stopped = token in self._options.end_tokens and not self._document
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

    def _choose(self, logits: Scores) -> int:
        choice = self._policy.next_choice(self._sequence.token_ids)
        if self._needs_logits:
            check_finite(logits)  # before anything can mask a NaN
        logprobs = log_softmax(logits) if self._options.logprobs else None
        constrain(logits, choice)
        logits = apply_processors(self._options.logits_processors, choice.history, logits)
        if self._document:
            self._document.mask(logits)
        token = checked(pick(logits, choice))
        if logprobs is not None:
            self._logprobs.append(float(logprobs[token]))
        return token
