"""The public face of a bundle that generates."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, Self

import msgspec

from twostroke.bundle.manifest import Bundle
from twostroke.errors import RequestError
from twostroke.runtime.backends.gpu import Gpu
from twostroke.runtime.batch import Backend, Limits
from twostroke.runtime.constraints import JsonCompiler
from twostroke.runtime.engine import Engine
from twostroke.runtime.options import LONG_ANSWER, SHORT_ANSWER, Options, count_new_tokens, resolve
from twostroke.runtime.prompts import Prompt, PromptReader, as_many, for_each
from twostroke.runtime.requests.base import Result
from twostroke.runtime.requests.beams import BeamSearch
from twostroke.runtime.requests.driven import State
from twostroke.runtime.requests.generation import Generation, Proposer
from twostroke.runtime.requests.scoring import Scoring
from twostroke.runtime.sampling import Scores, nth_seed
from twostroke.runtime.speculation import PromptLookup
from twostroke.runtime.text import TextStream

Messages = Sequence[Mapping[str, Any]]


class Model:
    """Generates from a bundle. Calls from several threads are batched together."""

    def __init__(
        self, bundle: Bundle, backend: Backend, limits: Limits, load_draft: Callable[[str], object], gpu: Gpu | None
    ) -> None:
        self.bundle, self.gpu = bundle, gpu
        self.max_length = limits.max_length
        self._read = PromptReader(bundle, limits.max_length)
        self.tokenizer = self._read.tokenizer
        self._defaults = bundle.generation_config()
        self._engine = Engine(backend, limits)
        self._load_draft, self._drafts_lock = load_draft, threading.Lock()
        self._drafts: dict[str, Model] = {}  # those that were loaded here, by path

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """Continues one prompt, giving a Result, or each of a list, giving a list.

        With num_return_sequences above 1, each Result is a list of them, the best beam first.
        """
        return self._generate(prompts, options, SHORT_ANSWER)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[str, None, None]:
        """Yields pieces of text that join to what `generate` gives. Dropping the stream cancels it."""
        return self._pieces(self._streamed(prompt, options, SHORT_ANSWER))

    def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[str, None]:
        """As `stream`, for `async for`. The steps run outside the event loop."""
        return self._async_pieces(self._streamed(prompt, options, SHORT_ANSWER))

    def chat(self, messages: Messages, **options: Any) -> Any:
        """The assistant's next turn, as from `generate`."""
        return self._generate(self.chat_prompt(messages), options, LONG_ANSWER)

    def stream_chat(self, messages: Messages, **options: Any) -> Generator[str, None, None]:
        return self._pieces(self._streamed(self.chat_prompt(messages), options, LONG_ANSWER))

    def chat_prompt(self, messages: Messages, **variables: Any) -> list[int]:
        """The token ids of a conversation. `variables`, such as `tools`, go to the model's template."""
        from twostroke.runtime.chat import render

        return list(self._read.encode(render(self.bundle.manifest, messages, variables), add_special_tokens=False).ids)

    def forward(self, prompt: Prompt) -> Scores:
        """The [tokens, vocab] logits of a prompt."""
        request = Scoring(self._read(prompt), self.bundle.manifest.vocab_size)
        with self._engine.serving([request]):
            self._engine.run_until(request)
        return request.logits

    def prefill(self, prompts: Sequence[Prompt]) -> State:
        """Runs the prompts, and leaves the rest of the loop to the caller."""
        return State(self._engine, for_each(as_many(prompts)[0], self._read), self.max_length, self._read.token_ids)

    def close(self) -> None:
        """Frees the weights and the cache."""
        self._engine.close()
        for draft in self._drafts.values():
            draft.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, prompts: object, given: dict[str, Any], default_length: int) -> Any:
        prompts, several = as_many(prompts)
        options = resolve(self._defaults, given, self.bundle.manifest.vocab_size)
        by_prompt = for_each(prompts, partial(self._requests, options, given, default_length))
        requests = [request for each in by_prompt for request in each]
        with self._engine.serving(requests):
            for request in requests:
                self._engine.run_until(request)
        results = [[result for request in each for result in request.results()] for each in by_prompt]
        answers: list[Result] | list[list[Result]]
        answers = results if options.num_return_sequences > 1 else [result for (result,) in results]
        return answers if several else answers[0]

    def _streamed(self, prompt: Prompt, given: dict[str, Any], default_length: int) -> Generation:
        self._read.need_tokenizer("stream text")
        options = resolve(self._defaults, given, self.bundle.manifest.vocab_size)
        request, *others = self._requests(options, given, default_length, prompt)
        if others or not isinstance(request, Generation):
            raise RequestError("a stream is one text. Pass num_beams=1 and num_return_sequences=1, or use generate.")
        self._engine.scheduler.check_fits(request.group)
        request.follows_text = True
        return request

    def _pieces(self, request: Generation) -> Generator[str, None, None]:
        with self._engine.serving([request]):
            while piece := self._next_piece(request):
                yield piece

    async def _async_pieces(self, request: Generation) -> AsyncGenerator[str, None]:
        # A thread of its own: in the loop's small pool, streams that wait for a row would starve those that have one.
        waiter, loop = ThreadPoolExecutor(1), asyncio.get_running_loop()
        try:
            with self._engine.serving([request]):
                while piece := await loop.run_in_executor(waiter, self._next_piece, request):
                    yield piece
        finally:
            waiter.shutdown(wait=False)

    def _next_piece(self, request: Generation) -> str | None:
        self._engine.run_until(request, lambda: bool(request.pieces))
        return request.pieces.popleft() if request.pieces else None

    def _requests(
        self, options: Options, given: dict[str, Any], default_length: int, prompt: object
    ) -> Sequence[Generation | BeamSearch]:
        token_ids = self._read(prompt, options.bos_token_id)
        room = self.max_length - len(token_ids)
        new_tokens = count_new_tokens(options, given, len(token_ids), room, default_length)
        if new_tokens > room:
            raise RequestError(
                f"the prompt has {len(token_ids):,} tokens and asks for {new_tokens:,} more, and {self._read.holds}. "
                f"Shorten the prompt{f', or lower max_new_tokens to {room:,}' if room else ''}."
            )
        tokenizer = self._read.need_tokenizer("find stop strings") if options.stop_strings else self.tokenizer
        text = tokenizer and TextStream(tokenizer, token_ids, options.stop_strings)
        if options.num_beams > 1:
            return [BeamSearch(token_ids, new_tokens, options, text)]
        requests = []
        for index in range(options.num_return_sequences):
            own = (
                options
                if options.seed is None
                else msgspec.structs.replace(options, seed=nth_seed(options.seed, index))
            )
            constraint = None if own.json_schema is None else self._compile_json(own.json_schema, own.end_tokens)
            requests.append(
                Generation(token_ids, new_tokens, own, text and text.copy(), self._proposer(own), constraint)
            )
        return requests

    @cached_property
    def _compile_json(self) -> JsonCompiler:
        return JsonCompiler(self._read.need_tokenizer("follow a JSON schema"), self.bundle.manifest.vocab_size)

    def _proposer(self, options: Options) -> Proposer | None:
        if options.draft_model is None:
            return PromptLookup(options.prompt_lookup_num_tokens) if options.prompt_lookup_num_tokens else None
        draft = options.draft_model
        if isinstance(draft, str | os.PathLike):
            with self._drafts_lock:
                draft = self._drafts.get(path := os.path.realpath(draft)) or self._load_draft(path)
                self._drafts[path] = self._checked_draft(draft)
        return partial(self._checked_draft(draft)._guess, options.num_assistant_tokens, self.bundle.manifest.vocab_size)

    def _checked_draft(self, draft: object) -> "Model":
        if not isinstance(draft, Model) or draft is self:
            raise RequestError("draft_model is another language model: a bundle's path, or a loaded one.")
        sizes = draft.bundle.manifest.vocab_size, self.bundle.manifest.vocab_size
        if (draft._vocabulary != self._vocabulary) if draft.tokenizer and self.tokenizer else (sizes[0] != sizes[1]):
            raise RequestError("the draft model has another vocabulary. Choose one with this model's tokenizer.")
        return draft

    @cached_property
    def _vocabulary(self) -> int:
        return hash(frozenset(self._read.need_tokenizer("compare vocabularies").get_vocab().items()))

    def _guess(self, most: int, vocab_size: int, token_ids: list[int], room: int) -> list[int]:
        """As a draft: a greedy continuation. Prefix reuse keeps it from computing any token twice."""
        pages, own_size = self._engine.scheduler.pages, self.bundle.manifest.vocab_size
        count = min(most, room, min(self.max_length, pages.page_count * pages.page_size) - len(token_ids))
        if count < 1 or max(token_ids) >= own_size:  # two models of one tokenizer may pad it differently
            return []
        request = Generation(token_ids, count, Options(suppress_tokens=list(range(vocab_size, own_size))), None)
        with self._engine.serving([request]):
            self._engine.run_until(request)
        return request.results()[0].token_ids
