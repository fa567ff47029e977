"""A smaller model as a guesser."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from twostroke.runtime.engine import Engine
from twostroke.runtime.options import Options
from twostroke.runtime.requests.generation import Generation
from twostroke.runtime.sequences import TokenSequence
from twostroke.runtime.speculation import Question

_CATCH_UP = 512  # tokens of a prompt that the draft reads in one of the asker's steps, which every caller waits for


@dataclass
class _Asker:
    # Each guess starts from the pages of the last. Without prefix reuse, this salt keeps other requests from them.
    private_salt: bytes = field(default_factory=lambda: b"private " + secrets.token_bytes(16))
    read: int = 0  # of its tokens, by the draft


_ASKERS: WeakKeyDictionary[TokenSequence, _Asker] = WeakKeyDictionary()


@dataclass(frozen=True)
class Draft:
    """It continues each text greedily, all of them in one batch."""

    engine: Engine
    count: int  # of guesses at a time
    max_length: int
    reuses_prefixes: bool
    # Two models of one tokenizer may pad it differently.
    vocab_size: int
    asker_vocab_size: int = field(kw_only=True)

    def guess(self, questions: Sequence[Question]) -> list[list[int]]:
        requests = [self._request(question) for question in questions]
        self.engine.run([request for request in requests if request])
        answers = []
        for question, request in zip(questions, requests, strict=True):
            has_caught_up = _ASKERS[question.asker].read == len(question.token_ids)
            answers.append(request.results()[0].token_ids if request and has_caught_up else [])
        return answers

    def _request(self, question: Question) -> Generation | None:
        if question.asker not in _ASKERS:
            _ASKERS[question.asker] = _Asker()
        asker = _ASKERS[question.asker]
        token_ids = question.token_ids[: asker.read + _CATCH_UP]
        count = min(self.count, question.room, min(self.max_length, self.engine.capacity) - len(question.token_ids))
        if count < 1 or max(token_ids) >= self.vocab_size:
            return None
        asker.read = len(token_ids)
        if asker.read < len(question.token_ids):
            count = 1
        salt = question.asker.salt
        if salt is None or not self.reuses_prefixes:
            salt = asker.private_salt
        options = Options(suppress_tokens=list(range(self.asker_vocab_size, self.vocab_size)))
        sequence = TokenSequence.of_prompt(token_ids, salt)
        sequence.is_a_guess = True
        return Generation(sequence, count, options)
