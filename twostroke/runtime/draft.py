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

# Each guess starts from the pages of the last. Without prefix reuse, a salt of the asker's own keeps others from them.
_PRIVATE_SALTS: WeakKeyDictionary[TokenSequence, bytes] = WeakKeyDictionary()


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
        return [request.results()[0].token_ids if request else [] for request in requests]

    def _request(self, question: Question) -> Generation | None:
        token_ids = question.token_ids
        count = min(self.count, question.room, min(self.max_length, self.engine.capacity) - len(token_ids))
        if count < 1 or max(token_ids) >= self.vocab_size:
            return None
        salt = question.asker.salt
        if salt is None or not self.reuses_prefixes:
            salt = _PRIVATE_SALTS.setdefault(question.asker, b"private " + secrets.token_bytes(16))
        options = Options(suppress_tokens=list(range(self.asker_vocab_size, self.vocab_size)))
        return Generation(TokenSequence.of_prompt(token_ids, salt), count, options)
