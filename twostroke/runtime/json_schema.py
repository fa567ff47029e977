"""Keeps a request's text on the way to a JSON document that fits a schema, or to a reply that holds some."""

import codecs
import copy
import json
from collections.abc import Collection
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from twostroke.errors import RequestError, summary
from twostroke.runtime.sampling import Scores
from twostroke.text.codec import Codec
from twostroke.text.schema_grammar import LAYOUT, schema_text

_Utf8 = codecs.getincrementaldecoder("utf-8")
_END = "<|the end of the document \U000f0002|>"


class JsonCompiler:
    """llguidance is shown the ordinary tokens, and an end token of its own. So the grammar alone says what is text.

    A grammar may also name the `markers`, which are added tokens, by their ids.
    """

    def __init__(self, codec: Codec, vocab_size: int, markers: Collection[int] = ()) -> None:
        import llguidance

        ordinary = _ordinary_tokenizer(codec, markers)
        ordinary.add_special_tokens([_END])
        end = ordinary.token_to_id(_END)
        size = max(vocab_size, codec.tokenizer.get_vocab_size(), ordinary.get_vocab_size())
        banned = {*codec.special_tokens, end}.difference(markers)
        self._special = [token for token in banned if token is not None and token < size]
        self._markers = markers
        try:
            self._vocabulary = llguidance.LLTokenizer(ordinary.to_str(), size, end)
        except ValueError as error:
            raise RequestError(f"a JSON schema cannot be used with this tokenizer: {summary(error)}.") from error

    def __call__(self, schema: object, end_tokens: list[int]) -> "JsonDocument":
        import llguidance

        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema_text(schema), defaults=LAYOUT)
        except ValueError as error:
            raise RequestError(f"json_schema cannot be used: {summary(error)}.") from error
        return self.follow(grammar, end_tokens, "json_schema")

    def follow(self, grammar: str, end_tokens: list[int], subject: str) -> "JsonDocument":
        """`subject` names the grammar's source in errors."""
        import llguidance

        if not end_tokens:
            raise RequestError(f"{subject} needs an end token, to end the text with. Pass eos_token_id.")
        try:
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
        except UnicodeEncodeError:
            raise RequestError(f"{subject} is not valid Unicode.") from None
        document = JsonDocument(matcher, self._vocabulary, end_tokens, self._special, self._markers, subject)
        document.allowed_tokens()  # so that a bad schema fails before anything runs
        return document


class JsonDocument:
    """Its text is the very bytes that the grammar has accepted. `stopped` means that they are a whole document."""

    def __init__(
        self,
        matcher: Any,
        vocabulary: Any,
        end_tokens: list[int],
        special_tokens: list[int],
        markers: Collection[int],
        subject: str,
    ) -> None:
        self.stopped = False
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        self._special_tokens = special_tokens
        self._markers = markers
        self._subject = subject
        self._utf8 = _Utf8(errors="replace")

    def copy(self) -> "JsonDocument":
        """Of one that has taken no token yet."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        twin._utf8 = _Utf8(errors="replace")
        return twin

    def allowed_tokens(self) -> np.ndarray:
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bitmask, bitorder="little")
        allowed[self._special_tokens] = 0
        if self._matcher.is_accepting():  # as after any digit of a bare number
            allowed[self._end_tokens] = 1
        return allowed

    def mask(self, logits: Scores) -> None:
        logits[self.allowed_tokens()[: len(logits)] == 0] = -np.inf

    def push(self, token: int, last: bool) -> str:
        if token in self._end_tokens and self._matcher.is_accepting():
            self.stopped = True
            return ""
        self._matcher.consume_token(token)
        self._check()
        self.stopped = self._matcher.is_stopped() and self._matcher.is_accepting()
        written = b"" if token in self._markers else self._vocabulary.decode_bytes([token])
        return self._utf8.decode(written, final=last)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"{self._subject} cannot be followed: {self._matcher.get_error().splitlines()[0]}.")


def _ordinary_tokenizer(codec: Codec, markers: Collection[int]) -> Tokenizer:
    """With no added token that text could spell. One outside the vocabulary keeps its id only if all such stay."""
    description = json.loads(codec.tokenizer.to_str())
    kept = []
    for token in description["added_tokens"] if markers else []:
        if codec.tokenizer.model.token_to_id(token["content"]) is None:
            kept.append(token | {"content": f"<|{token['id']} \U000f0002|>", "special": True, "normalized": False})
        elif token["id"] in markers:
            kept.append(token | {"special": True})
    return Tokenizer.from_str(json.dumps(description | {"added_tokens": kept}))
