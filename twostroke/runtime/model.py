"""The public face of a loaded bundle."""

from collections.abc import Generator, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, Self, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, damaged
from twostroke.errors import RequestError, summary
from twostroke.runtime.batch import Backend, Limits
from twostroke.runtime.engine import Engine
from twostroke.runtime.options import count_new_tokens, resolve
from twostroke.runtime.requests import Generation, Result, Scoring
from twostroke.runtime.text import TextStream

Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer]


class Model:
    """Generates from a bundle. Any thread may call it."""

    def __init__(self, bundle: Bundle, backend: Backend, limits: Limits) -> None:
        self.bundle = bundle
        self.max_length = limits.max_length
        self.tokenizer = _read_tokenizer(bundle)
        self._defaults = bundle.generation_config()
        self._engine = Engine(backend, limits)

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> Result: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Result]: ...
    def generate(self, prompts: Any, **options: Any) -> Result | list[Result]:
        """Continues one prompt, or each of a list. A prompt is a string or a list of token ids."""
        prompts = _plain(prompts)
        several = isinstance(prompts, list) and bool(prompts) and isinstance(_plain(prompts[0]), str | list)
        requests = self._generations(prompts if several else [prompts], options)
        with self._engine.serving(requests):
            for request in requests:
                self._engine.run_until(request)
        results = [request.result() for request in requests]
        return results if several else results[0]

    def stream(self, prompt: Prompt, **options: Any) -> Generator[str, None, None]:
        """Yields pieces of text that join to what `generate` gives. Dropping the stream cancels it."""
        self._need_tokenizer("stream text")
        (request,) = self._generations([prompt], options)
        request.follows_text = True
        return self._pieces(request)

    def forward(self, prompt: Prompt) -> NDArray[np.float32]:
        """The [tokens, vocab] logits of a prompt."""
        request = Scoring(self._token_ids(prompt), self.bundle.manifest.vocab_size)
        with self._engine.serving([request]):
            self._engine.run_until(request)
        return request.logits

    def close(self) -> None:
        """Frees the weights and the cache."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pieces(self, request: Generation) -> Generator[str, None, None]:
        with self._engine.serving([request]):
            while True:
                self._engine.run_until(request, lambda: bool(request.pieces))
                if not request.pieces:
                    return
                yield request.pieces.popleft()

    def _generations(self, prompts: list[Prompt], given: dict[str, Any]) -> list[Generation]:
        """Checks every prompt before any of them runs."""
        options = resolve(self._defaults, given, self.bundle.manifest.vocab_size)
        if options.stop_strings:
            self._need_tokenizer("find stop strings")
        requests = []
        for number, prompt in enumerate(prompts, 1):
            try:
                token_ids = self._token_ids(prompt, options.bos_token_id)
                room = self.max_length - len(token_ids)
                new_tokens = count_new_tokens(options, given, len(token_ids), room)
                if new_tokens > room:
                    remedy = f", or lower max_new_tokens to {room:,}" if room else ""
                    raise RequestError(
                        f"the prompt has {len(token_ids):,} tokens and asks for {new_tokens:,} more, and "
                        f"{self._holds}. Shorten the prompt{remedy}."
                    )
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise RequestError(f"prompt {number} of {len(prompts)}: {error}") from None
            text = self.tokenizer and TextStream(self.tokenizer, token_ids, options.stop_strings)
            requests.append(Generation(token_ids, new_tokens, options, text))
        return requests

    def _token_ids(self, prompt: Prompt, start_token: int | None = None) -> list[int]:
        tokens = _plain(prompt)
        if isinstance(tokens, str):
            try:
                tokens.encode()
            except UnicodeEncodeError as error:
                raise RequestError(f"the prompt is not valid Unicode: {error}.") from None
            tokens = self._need_tokenizer("read text").encode(tokens).ids if tokens else []
        if not isinstance(tokens, list) or not all(map(_is_integer, tokens)):
            raise RequestError(f"a prompt is a string or a list of integer token ids, not {prompt!r:.60}.")
        if not tokens and start_token is None:
            raise RequestError("the prompt is empty. Give at least one token, or a bos_token_id to start from.")
        if len(tokens) > self.max_length:
            raise RequestError(f"the prompt has {len(tokens):,} tokens, and {self._holds}. Shorten the prompt.")
        vocab_size = self.bundle.manifest.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise RequestError(f"token id {token} is out of range: this model's run from 0 to {vocab_size - 1:,}.")
        return [int(token) for token in tokens or [start_token]]

    @cached_property
    def _holds(self) -> str:
        if self.max_length < self.bundle.manifest.max_length:
            return f"this model was loaded with max_length={self.max_length}"
        return describe_capacity(self.bundle)

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"this bundle has no tokenizer, so it cannot {purpose}. Use token ids, or export it with tokenizer=."
            )
        return self.tokenizer


def describe_capacity(bundle: Bundle) -> str:
    reason = bundle.manifest.max_length_reason
    return f"this model holds {bundle.manifest.max_length:,}" + (f" ({reason})" if reason else "")


def _read_tokenizer(bundle: Bundle) -> Tokenizer | None:
    if names.TOKENIZER not in bundle.manifest.files:
        return None
    try:
        return Tokenizer.from_file(str(bundle.path / names.TOKENIZER))
    except Exception as error:  # tokenizers raises nothing narrower
        raise damaged(bundle.path / names.TOKENIZER, summary(error)) from error


def _plain(value: Any) -> Any:
    """Arrays, tensors, tuples and ranges as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple | range) else value


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
