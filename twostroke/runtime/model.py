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
from twostroke.runtime.engine import Engine
from twostroke.runtime.json_schema import JsonCompiler
from twostroke.runtime.options import (
    LONG_ANSWER,
    SHORT_ANSWER,
    Options,
    count_new_tokens,
    is_option,
    resolve,
    unknown_option,
)
from twostroke.runtime.pages import Scope
from twostroke.runtime.prompts import Prompt, PromptReader, as_many, for_each
from twostroke.runtime.requests.base import Result
from twostroke.runtime.requests.beams import BeamSearch
from twostroke.runtime.requests.driven import State
from twostroke.runtime.requests.generation import Generation, Proposer
from twostroke.runtime.requests.scoring import Scoring
from twostroke.runtime.sampling import Scores, nth_seed
from twostroke.runtime.speculation import PromptLookup
from twostroke.text.chat import Conversation
from twostroke.text.stream import TextSink, TextStream

Messages = Sequence[Mapping[str, Any]]

_COUNTABLE = 65_536  # tokens past the model's length that `chat_prompt` still gives, for a caller who trims a chat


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
        self._reuses_prefixes = limits.prefix_reuse
        self._engine = Engine(backend, limits)
        self._load_draft, self._drafts_lock = load_draft, threading.Lock()
        self._drafts: dict[str, Model] = {}  # those that were loaded here, by path

    def generate(self, prompts: Prompt | Conversation | Sequence[Prompt | Conversation], **options: Any) -> Any:
        """Continues one prompt, giving a Result, or each of a list, giving a list.

        With num_return_sequences above 1, each Result is a list of them, the best beam first.
        """
        listed, several = as_many(prompts)
        resolved = resolve(self._defaults, options, self.bundle.manifest.vocab_size)
        by_prompt = for_each(listed, partial(self._requests, resolved, options))
        requests = [request for each in by_prompt for request in each]
        with self._engine.serving(requests):
            for request in requests:
                self._engine.run_until(request)
        results = [[result for request in each for result in request.results()] for each in by_prompt]
        answers: list[Result] | list[list[Result]]
        answers = results if resolved.num_return_sequences > 1 else [result for (result,) in results]
        return answers if several else answers[0]

    def stream(self, prompt: Prompt, **options: Any) -> Generator[str, None, None]:
        """Yields pieces of text that join to what `generate` gives. Dropping the stream cancels it."""
        return self._pieces(self._streamed(prompt, options))

    def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[str, None]:
        """As `stream`, for `async for`. The steps run outside the event loop."""
        return self._async_pieces(self._streamed(prompt, options))

    def chat(self, messages: Messages | Sequence[Messages], **keywords: Any) -> Any:
        """The assistant's next turn, as from `generate`. A list of chats gives a list.

        The keywords are generation options, `chat_prompt`'s arguments, and the variables that the template reads.
        """
        arguments, options = self._sorted_keywords(keywords)
        if _is_list_of_chats(messages):
            return self.generate([Conversation(each, arguments) for each in messages], **options)
        return self.generate(Conversation(messages, arguments), **options)

    def stream_chat(self, messages: Messages, **keywords: Any) -> Generator[str, None, None]:
        arguments, options = self._sorted_keywords(keywords)
        return self._pieces(self._streamed(Conversation(messages, arguments), options))

    def chat_prompt(self, messages: Messages | Sequence[Messages], **arguments: Any) -> Any:
        """The token ids of a chat, or of each of a list. The arguments are those of transformers' apply_chat_template.

        Here add_generation_prompt and sanitize_control_tokens are on by default.
        """

        def token_ids(chat: object) -> list[int]:
            return self._read.chat_ids(Conversation(chat, arguments), self.max_length + _COUNTABLE)

        return for_each(messages, token_ids, "chat") if _is_list_of_chats(messages) else token_ids(messages)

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

    def _sorted_keywords(self, keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A chat's arguments, and the generation options."""
        options = {name: value for name, value in keywords.items() if is_option(name)}
        arguments = {name: value for name, value in keywords.items() if name not in options}
        known = self._read.need_chat().argument_names(arguments)
        for name in arguments:
            if name not in known:
                raise unknown_option(name, known)
        return arguments, options

    def _streamed(self, prompt: Prompt | Conversation, given: dict[str, Any]) -> Generation:
        self._read.need_codec("stream text")
        options = resolve(self._defaults, given, self.bundle.manifest.vocab_size)
        request, *others = self._requests(options, given, prompt)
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

    def _requests(self, options: Options, given: dict[str, Any], prompt: object) -> Sequence[Generation | BeamSearch]:
        default_length = LONG_ANSWER if isinstance(prompt, Conversation) else SHORT_ANSWER
        token_ids = self._read(prompt, options.bos_token_id)
        room = self.max_length - len(token_ids)
        new_tokens = count_new_tokens(options, given, len(token_ids), room, default_length)
        if new_tokens > room:
            raise RequestError(
                f"the prompt has {len(token_ids):,} tokens and asks for {new_tokens:,} more, and {self._read.holds}. "
                f"Shorten the prompt{f', or lower max_new_tokens to {room:,}' if room else ''}."
            )
        codec = self._read.need_codec("find stop strings") if options.stop_strings else self._read.codec
        text = TextStream(codec, token_ids, options.stop_strings, options.skip_special_tokens) if codec else None
        if options.num_beams > 1:
            return [BeamSearch(token_ids, new_tokens, options, text)]
        requests = []
        for index in range(options.num_return_sequences):
            own = (
                options
                if options.seed is None
                else msgspec.structs.replace(options, seed=nth_seed(options.seed, index))
            )
            sink: TextSink | None = text.copy() if text else None
            if own.json_schema is not None:
                sink = self._compile_json(own.json_schema, own.end_tokens)
            requests.append(Generation(token_ids, new_tokens, own, sink, self._proposer(own)))
        return requests

    @cached_property
    def _compile_json(self) -> JsonCompiler:
        return JsonCompiler(self._read.need_codec("follow a JSON schema"), self.bundle.manifest.vocab_size)

    def _proposer(self, options: Options) -> Proposer | None:
        if options.draft_model is None:
            return PromptLookup(options.prompt_lookup_num_tokens) if options.prompt_lookup_num_tokens else None
        draft = options.draft_model
        if isinstance(draft, str | os.PathLike):
            with self._drafts_lock:
                draft = self._drafts.get(path := os.path.realpath(draft)) or self._load_draft(path)
                self._drafts[path] = self._checked_draft(draft)
        draft = self._checked_draft(draft)
        # Each guess starts from the last one's pages. Without prefix reuse, no other request may find them.
        scope = None if self._reuses_prefixes and draft._reuses_prefixes else Scope()
        return partial(draft._guess, options.num_assistant_tokens, self.bundle.manifest.vocab_size, scope)

    def _checked_draft(self, draft: object) -> "Model":
        if not isinstance(draft, Model) or draft is self:
            raise RequestError("draft_model is another language model: a bundle's path, or a loaded one.")
        if draft._read.codec and self._read.codec:
            is_alike = draft._read.codec.vocabulary_hash == self._read.codec.vocabulary_hash
        else:
            is_alike = draft.bundle.manifest.vocab_size == self.bundle.manifest.vocab_size
        if not is_alike:
            raise RequestError("the draft model has another vocabulary. Choose one with this model's tokenizer.")
        return draft

    def _guess(self, most: int, vocab_size: int, scope: Scope | None, token_ids: list[int], room: int) -> list[int]:
        """As a draft: a greedy continuation. It finds what it has already computed in the cache."""
        pages, own_size = self._engine.scheduler.pages, self.bundle.manifest.vocab_size
        count = min(most, room, min(self.max_length, pages.page_count * pages.page_size) - len(token_ids))
        if count < 1 or max(token_ids) >= own_size:  # two models of one tokenizer may pad it differently
            return []
        options = Options(suppress_tokens=list(range(vocab_size, own_size)))
        request = Generation(token_ids, count, options, None, scope=scope)
        with self._engine.serving([request]):
            self._engine.run_until(request)
        return request.results()[0].token_ids


def _is_list_of_chats(messages: object) -> bool:
    return isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
