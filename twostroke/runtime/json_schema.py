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
from twostroke.runtime.schema_depth import check_depth
from twostroke.text.codec import Codec
from twostroke.text.values import plain_data, too_deep

# Free whitespace would let a model pad a document until its tokens ran out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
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
            grammar = llguidance.LLMatcher.grammar_from_json_schema(_as_text(schema), defaults=_LAYOUT)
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
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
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


def json_rule(schema: object) -> str:
    """The body of a rule in a Lark grammar, for a value that fits the schema."""
    plain = json.loads(_as_text(schema))
    if isinstance(plain, bool):
        plain = {"allOf": [plain]}
    own_layout = plain.get("x-guidance")
    plain["x-guidance"] = _LAYOUT | (own_layout if isinstance(own_layout, dict) else {})
    return f"%json {json.dumps(plain)}"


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


def _as_text(schema: Any) -> str:
    try:
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):  # pydantic's
            schema = schema.model_json_schema()
        elif isinstance(schema, str):
            schema = json.loads(schema)
    except RecursionError:
        raise too_deep("json_schema") from None
    except Exception as error:  # pydantic's errors share no narrower base with json's
        raise RequestError(f"json_schema cannot be used: {summary(error)}.") from error
    if not isinstance(schema, dict | bool):
        raise RequestError("json_schema is a dict, its JSON text, or a pydantic class.")
    copied = plain_data(schema, "json_schema")
    check_depth(copied)
    try:
        return json.dumps(copied, allow_nan=False, default=repr)
    except (TypeError, ValueError) as error:
        raise RequestError(f"json_schema cannot be used: {summary(error)}.") from error
