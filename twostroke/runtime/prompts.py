"""From what a caller gives as a prompt to token ids that the model can take."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, NoReturn, TypeAlias, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Bundle, DecoderManifest, TransformerManifest
from twostroke.errors import ContextLengthError, RequestError, brief
from twostroke.text.chat import ChatEncoder, Conversation
from twostroke.text.codec import Codec

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer]
T = TypeVar("T")

_MOST_ITEMS = 2**26


class PromptReader:
    def __init__(self, bundle: Bundle, max_length: int) -> None:
        manifest = bundle.manifest_as(TransformerManifest)
        self.codec = Codec.of(bundle)
        self.tokenizer = self.codec.tokenizer if self.codec else None
        self.holds = describe_capacity(manifest)
        if max_length < manifest.max_length:
            self.holds = f"this model was loaded with max_length={max_length}"
        self.refused_token = manifest.refused_token if isinstance(manifest, DecoderManifest) else None
        self._chat = ChatEncoder.of(manifest, self.codec) if self.codec else None
        self._max_length = max_length
        self._vocab_size = manifest.vocab_size

    def __call__(self, prompt: object, start_token: int | None = None) -> list[int]:
        if isinstance(prompt, Conversation):
            prompt = self.chat_ids(prompt, self._max_length)
        elif isinstance(prompt, str):
            prompt = self._text_ids(prompt)
        if is_sequence(prompt) and len(prompt) > self._max_length:
            self._refuse_length(f"{len(prompt):,}")
        tokens = self.token_ids(prompt)
        if not tokens and start_token is not None:
            return self.token_ids([start_token])
        if not tokens:
            raise RequestError("the prompt is empty. Give at least one token, or a bos_token_id to start from.")
        return tokens

    def chat_ids(self, chat: Conversation, limit: int) -> list[int]:
        """A chat that is far past the limit is refused before it is all tokenized."""
        return self.need_chat().encode(chat, lambda text: self._check_length(text, limit))

    def token_ids(self, given: object) -> list[int]:
        tokens = plain(given)
        if not isinstance(tokens, list) or not all(type(token) is int or is_integer(token) for token in tokens):
            raise RequestError(f"expected a string or a list of integer token ids, not {brief(given)}.")
        if tokens:
            self._check_range(min(tokens))
            self._check_range(max(tokens))
        if self.refused_token is not None and self.refused_token in tokens:
            raise RequestError(
                f"token id {self.refused_token} is the padding token, which this model gives no position of its own, "
                "and a bundle cannot read. Leave it out: prompts need no padding."
            )
        return list(map(int, tokens))

    def need_codec(self, purpose: str) -> Codec:
        if self.codec is None:
            raise _no_tokenizer(purpose)
        return self.codec

    def need_chat(self) -> ChatEncoder:
        if self._chat is None:
            raise _no_tokenizer("read a chat, and has no chat template")
        return self._chat

    def _text_ids(self, text: str) -> list[int]:
        if not text:
            return []
        self._check_length(text, self._max_length)
        return list(self.need_codec("read text").encode(text).ids)

    def _check_range(self, token: int) -> None:
        if not 0 <= token < self._vocab_size:
            added = self.codec.added_tokens.get(token) if self.codec else None
            name = f"{token}, {added.content}," if added else brief(token)
            raise RequestError(f"token id {name} is out of range: this model's run from 0 to {self._vocab_size - 1:,}.")

    def _check_length(self, text: str, limit: int) -> None:
        if self.need_codec("read text").surely_exceeds(text, limit):
            self._refuse_length(f"more than {limit:,}")

    def _refuse_length(self, count: str) -> NoReturn:
        raise ContextLengthError(f"the prompt has {count} tokens, and {self.holds}. Shorten the prompt.")


def as_many(prompts: Any) -> tuple[list[Any], bool]:
    """A list of prompts, and whether the caller gave one."""
    first = next(iter(prompts), None) if is_sequence(prompts) else None
    if isinstance(first, str | Conversation) or is_sequence(first):
        return list(prompts), True
    return [prompts], False


def for_each(prompts: Sequence[Any], read: Callable[[Any], T], noun: str = "prompt") -> list[T]:
    return list(read_in_turn(prompts, len(prompts), read, noun))


def read_in_turn(items: Iterable[Any], count: int, read: Callable[[Any], T], noun: str) -> Iterator[T]:
    """Says which one is at fault, if one of several is."""
    for number, item in enumerate(items, 1):
        try:
            result = read(item)
        except RequestError as error:
            if count == 1:
                raise
            raise type(error)(f"{noun} {number} of {count}: {error}") from None
        yield result


def describe_capacity(manifest: TransformerManifest) -> str:
    reason = manifest.max_length_reason
    return f"this model holds {manifest.max_length:,}" + (f" ({reason})" if reason else "")


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether `plain` would give a list."""
    if isinstance(value, list | tuple | range):
        return True
    return hasattr(value, "tolist") and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def plain(value: Any) -> Any:
    """Arrays, tensors, tuples and ranges as lists."""
    if is_sequence(value) and len(value) > _MOST_ITEMS:
        raise RequestError(f"{len(value):,} items are more than any model takes. Give fewer.")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [each.tolist() if hasattr(each, "tolist") and not is_sequence(each) else each for each in value]
    return value


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _no_tokenizer(purpose: str) -> RequestError:
    return RequestError(
        f"this bundle has no tokenizer, so it cannot {purpose}. Use token ids, or export it with tokenizer=."
    )
