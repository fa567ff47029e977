"""What narrows a choice of token from outside: a caller's functions, and a JSON schema."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from twostroke.errors import RequestError, summary
from twostroke.runtime.sampling import Scores

# Free whitespace would let a model pad a document until its tokens ran out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def apply_processors(processors: Sequence[Any], token_ids: list[int], logits: Scores) -> Scores:
    for processor in processors:
        result = np.array(processor(list(token_ids), logits.copy()), np.float32)
        if result.shape != logits.shape or not result.max() < np.inf:
            raise RequestError(f"a logits processor must return {len(logits):,} logits, none of them NaN or +inf.")
        logits = result
    return logits


class JsonConstraint:
    """Keeps one request's text on the way to a document that fits a schema."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def mask(self, logits: Scores) -> None:
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        logits[allowed[: len(logits)] == 0] = -np.inf

    def ends_with(self, token: int) -> bool:
        """Takes the chosen token, and says whether the document is complete."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"json_schema cannot be followed: {self._matcher.get_error().splitlines()[0]}.")


class JsonCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabularies: dict[tuple[int, ...], Any] = {}  # by end tokens; one takes a second to make

    def __call__(self, schema: dict[str, Any] | str, end_tokens: list[int]) -> JsonConstraint:
        import llguidance

        if not end_tokens:
            raise RequestError("json_schema needs an end token, to end a number with. Pass eos_token_id.")
        try:
            if (key := tuple(end_tokens)) not in self._vocabularies:
                size = max(self._vocab_size, self._tokenizer.get_vocab_size())
                self._vocabularies[key] = llguidance.LLTokenizer(self._tokenizer.to_str(), size, end_tokens)
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT)
        except ValueError as error:
            raise RequestError(f"json_schema cannot be used: {summary(error)}.") from error
        constraint = JsonConstraint(llguidance.LLMatcher(self._vocabularies[key], grammar, log_level=0))
        constraint.mask(np.zeros(1, np.float32))  # so that a bad schema fails before anything runs
        return constraint
