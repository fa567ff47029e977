"""From what a caller gives as a prompt to token ids that the model can take."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, damaged
from twostroke.errors import RequestError, summary

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer]
T = TypeVar("T")


class PromptReader:
    def __init__(self, bundle: Bundle, max_length: int) -> None:
        self.tokenizer = _read_tokenizer(bundle)
        self.holds = describe_capacity(bundle)
        if max_length < bundle.manifest.max_length:
            self.holds = f"this model was loaded with max_length={max_length}"
        self._max_length, self._vocab_size = max_length, bundle.manifest.vocab_size

    def __call__(self, prompt: object, start_token: int | None = None) -> list[int]:
        tokens = (self.encode(prompt).ids if prompt else []) if isinstance(prompt, str) else prompt
        if not (tokens := self.token_ids(tokens)) and start_token is not None:
            return [start_token]
        if not tokens:
            raise RequestError("the prompt is empty. Give at least one token, or a bos_token_id to start from.")
        if len(tokens) > self._max_length:
            raise RequestError(f"the prompt has {len(tokens):,} tokens, and {self.holds}. Shorten the prompt.")
        return tokens

    def encode(self, text: str, pair: str | None = None, add_special_tokens: bool = True) -> Any:
        try:
            f"{text}{pair}".encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode: {error}.") from None
        return self.need_tokenizer("read text").encode(text, pair, add_special_tokens=add_special_tokens)

    def token_ids(self, given: object) -> list[int]:
        tokens = plain(given)
        if not isinstance(tokens, list) or not all(type(token) is int or is_integer(token) for token in tokens):
            raise RequestError(f"expected a string or a list of integer token ids, not {given!r:.60}.")
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"token id {token} is out of range: this model's run from 0 to {self._vocab_size - 1:,}."
                )
        return list(map(int, tokens))

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"this bundle has no tokenizer, so it cannot {purpose}. Use token ids, or export it with tokenizer=."
            )
        return self.tokenizer


def as_many(prompts: object) -> tuple[list[Any], bool]:
    """A list of prompts, and whether the caller gave one."""
    prompts = plain(prompts)
    if isinstance(prompts, list) and prompts and isinstance(plain(prompts[0]), str | list):
        return prompts, True
    return [prompts], False


def for_each(prompts: Sequence[Any], read: Callable[[Any], T], noun: str = "prompt") -> list[T]:
    """Says which one is at fault, if one of several is."""
    results: list[T] = []
    try:
        for prompt in prompts:
            results.append(read(prompt))
    except RequestError as error:
        if len(prompts) == 1:
            raise
        raise RequestError(f"{noun} {len(results) + 1} of {len(prompts)}: {error}") from None
    return results


def describe_capacity(bundle: Bundle) -> str:
    reason = bundle.manifest.max_length_reason
    return f"this model holds {bundle.manifest.max_length:,}" + (f" ({reason})" if reason else "")


def plain(value: Any) -> Any:
    """Arrays, tensors, tuples and ranges as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [each.tolist() if hasattr(each, "tolist") else each for each in value]
    return value


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _read_tokenizer(bundle: Bundle) -> Tokenizer | None:
    if names.TOKENIZER not in bundle.manifest.files:
        return None
    try:
        return Tokenizer.from_file(str(bundle.path / names.TOKENIZER))
    except Exception as error:  # tokenizers raises nothing narrower
        raise damaged(bundle.path / names.TOKENIZER, summary(error)) from error
