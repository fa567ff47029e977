"""The public face of a bundle that generates."""

import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import cached_property, partial
from itertools import chain
from typing import Any, Literal, TypeVar, overload

from twostroke.bundle.manifest import Bundle, DecoderManifest
from twostroke.errors import RequestError
from twostroke.runtime.backends.gpu import Gpu
from twostroke.runtime.batch import Backend, Limits
from twostroke.runtime.builder import RequestBuilder
from twostroke.runtime.closable import Closable
from twostroke.runtime.draft import Draft
from twostroke.runtime.engine import Engine
from twostroke.runtime.events import Event, Result, Score, Status
from twostroke.runtime.options import Options, is_option, resolve, unknown_option
from twostroke.runtime.prompts import Prompt, PromptReader, as_many, for_each
from twostroke.runtime.requests.beams import BeamSearch
from twostroke.runtime.requests.driven import Driven
from twostroke.runtime.requests.generation import Generation
from twostroke.runtime.requests.scoring import Forward, Scoring
from twostroke.runtime.sampling import Scores
from twostroke.runtime.speculation import Guesser, PromptLookup
from twostroke.runtime.state import State
from twostroke.text.chat import Conversation

Messages = Sequence[Mapping[str, Any]]
AnyPrompt = Prompt | Conversation
Prompts = AnyPrompt | Sequence[AnyPrompt]
T = TypeVar("T")

_COUNTABLE = 65_536  # tokens past the model's length that `chat_prompt` still gives, for a caller who trims a chat


class Model(Closable):
    """Generates from a bundle. Calls from any number of threads and event loops are batched together."""

    def __init__(
        self, bundle: Bundle, backend: Backend, limits: Limits, load_draft: Callable[[str], object], gpu: Gpu | None
    ) -> None:
        self.bundle = bundle
        self.gpu = gpu
        self.max_length = limits.max_length
        self._vocab_size = bundle.manifest_as(DecoderManifest).vocab_size
        self._read = PromptReader(bundle, limits.max_length)
        self.tokenizer = self._read.tokenizer
        self._defaults = bundle.generation_config()
        self._reuses_prefixes = limits.prefix_reuse
        self._engine = Engine(backend, limits)
        self._build = RequestBuilder(self._read, self._engine, limits, self._vocab_size)
        self._load_draft = load_draft
        self._loading_draft = threading.Lock()
        self._drafts: dict[str, Model] = {}  # those that were loaded here, by path

    @cached_property
    def template_variables(self) -> frozenset[str]:
        """The chat keywords that only the bundle's own templates read. A server may let its clients set these."""
        names = self._read.need_chat().template_variables() if self._read.codec else {"enable_thinking"}
        return frozenset(name for name in names if not is_option(name))

    @overload
    def generate(self, prompts: AnyPrompt, *, num_return_sequences: Literal[1] = 1, **options: Any) -> Result: ...
    @overload
    def generate(
        self, prompts: Sequence[AnyPrompt], *, num_return_sequences: Literal[1] = 1, **options: Any
    ) -> list[Result]: ...
    @overload
    def generate(self, prompts: AnyPrompt, *, num_return_sequences: int, **options: Any) -> list[Result]: ...
    @overload
    def generate(
        self, prompts: Sequence[AnyPrompt], *, num_return_sequences: int, **options: Any
    ) -> list[list[Result]]: ...
    def generate(self, prompts: object, **options: Any) -> object:
        """Continues one prompt, giving a Result, or each of a list, giving a list.

        With num_return_sequences above 1, each Result is a list of them, the best beam first.
        """
        listed, several = as_many(prompts)
        resolved = resolve(self._defaults, options, self._vocab_size)
        by_prompt = for_each(listed, partial(self._requests, resolved, options))
        self._engine.run([request for each in by_prompt for request in each])
        answers: list[Result | list[Result]] = []
        for requests in by_prompt:
            results = [result for request in requests for result in request.results()]
            answers.append(results if resolved.num_return_sequences > 1 else results[0])
        return answers if several else answers[0]

    @overload
    def stream(self, prompt: AnyPrompt, *, events: Literal[False] = False, **options: Any) -> Generator[str]: ...
    @overload
    def stream(self, prompt: Prompts, *, events: Literal[True], **options: Any) -> Generator[Event]: ...
    def stream(self, prompt: Prompts, *, events: bool = False, **options: Any) -> Generator[str | Event]:
        """Yields pieces of text that join to what `generate` gives, or with `events` an Event for each token.

        Events may be those of a list of prompts, or of several samples. Dropping the stream cancels it.
        """
        return self._stream(prompt, events, options)

    @overload
    def astream(self, prompt: AnyPrompt, *, events: Literal[False] = False, **options: Any) -> AsyncGenerator[str]: ...
    @overload
    def astream(self, prompt: Prompts, *, events: Literal[True], **options: Any) -> AsyncGenerator[Event]: ...
    def astream(self, prompt: Prompts, *, events: bool = False, **options: Any) -> AsyncGenerator[str | Event]:
        """As `stream`, for `async for`. Nothing runs in the event loop, so errors come with the first piece."""
        return self._astream(partial(self._streamed, prompt, events, options), events)

    @overload
    def chat(self, messages: Messages, **keywords: Any) -> Result: ...
    @overload
    def chat(self, messages: Sequence[Messages], **keywords: Any) -> list[Result]: ...
    def chat(self, messages: Sequence[Any], **keywords: Any) -> object:
        """The assistant's next turn, as from `generate`, with its `reasoning` and `tool_calls` apart from its `text`.

        A list of chats gives a list. The keywords are generation options, `chat_prompt`'s arguments, and the
        variables that the template reads.
        """
        arguments, options = self._sorted_keywords(keywords)
        if _is_list_of_chats(messages):
            return self.generate([Conversation(each, arguments) for each in messages], **options)
        return self.generate(Conversation(messages, arguments), **options)

    def stream_chat(self, messages: Messages, *, events: bool = False, **keywords: Any) -> Generator[Any]:
        arguments, options = self._sorted_keywords(keywords)
        return self._stream(Conversation(messages, arguments), events, options)

    def astream_chat(self, messages: Messages, *, events: bool = False, **keywords: Any) -> AsyncGenerator[Any]:
        def prepare() -> list[Generation]:
            arguments, options = self._sorted_keywords(keywords)
            return self._streamed(Conversation(messages, arguments), events, options)

        return self._astream(prepare, events)

    @overload
    def chat_prompt(self, messages: Messages, **arguments: Any) -> list[int]: ...
    @overload
    def chat_prompt(self, messages: Sequence[Messages], **arguments: Any) -> list[list[int]]: ...
    def chat_prompt(self, messages: Sequence[Any], **arguments: Any) -> object:
        """The token ids of a chat, or of each of a list. The arguments are those of transformers' apply_chat_template.

        Here add_generation_prompt and sanitize_control_tokens are on by default.
        """

        def token_ids(chat: object) -> list[int]:
            return self._read.chat_ids(Conversation(chat, arguments), self.max_length + _COUNTABLE)

        return for_each(messages, token_ids, "chat") if _is_list_of_chats(messages) else token_ids(messages)

    @overload
    def score(self, prompts: Prompt, top_logprobs: int = 0, cache_salt: str = "") -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, prompts: Sequence[Prompt], top_logprobs: int = 0, cache_salt: str = "") -> list[Score]: ...
    def score(self, prompts: object, top_logprobs: int = 0, cache_salt: str = "") -> Score | list[Score]:
        """The log-probability of each token after the first, of one prompt or of each of a list."""
        listed, several = as_many(prompts)
        requests = self._scorings(listed, top_logprobs, cache_salt)
        self._engine.run(requests)
        scores = [request.result() for request in requests]
        return scores if several else scores[0]

    async def ascore(self, prompts: Sequence[Prompt], top_logprobs: int = 0, cache_salt: str = "") -> list[Score]:
        """As `score` of a list, for `await`."""
        requests = await _in_a_thread(self._scorings, prompts, top_logprobs, cache_salt)
        await self._engine.arun(requests)
        return [request.result() for request in requests]

    def status(self) -> Status:
        return self._engine.status()

    def forward(self, prompt: Prompt) -> Scores:
        """The [tokens, vocab] logits of a prompt."""
        request = Forward(self._read(prompt), self._build.salt(), self._vocab_size)
        self._engine.run([request])
        return request.logits

    def prefill(self, prompts: Sequence[Prompt]) -> State:
        """Runs the prompts, and leaves the rest of the loop to the caller."""
        listed, _ = as_many(prompts)
        request = Driven(for_each(listed, self._read), self._build.salt())
        return State(self._engine, request, self.max_length, self._read.token_ids)

    def close(self) -> None:
        """Frees the weights and the cache. Any call that is still running raises."""
        self._engine.close()
        for draft in list(self._drafts.values()):
            draft.close()

    def _stream(self, prompt: Prompts, events: bool, given: dict[str, Any]) -> Generator[str | Event]:
        stream = self._engine.stream(self._streamed(prompt, events, given))
        return stream if events else _pieces(stream)

    async def _astream(self, prepare: Callable[[], list[Generation]], events: bool) -> AsyncGenerator[str | Event]:
        requests = await _in_a_thread(prepare)
        async with aclosing(self._engine.astream(requests)) as stream:
            async for event in stream:
                if events:
                    yield event
                elif event.text:
                    yield event.text

    def _sorted_keywords(self, keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A chat's arguments, and the generation options."""
        options = {name: value for name, value in keywords.items() if is_option(name)}
        arguments = {name: value for name, value in keywords.items() if name not in options}
        known = self._read.need_chat().argument_names(arguments)
        for name in arguments:
            if name not in known:
                raise unknown_option(name, known)
        return arguments, options

    def _scorings(self, prompts: Sequence[Prompt], top_logprobs: int, cache_salt: str) -> list[Scoring]:
        options = resolve({}, {"top_logprobs": top_logprobs, "cache_salt": cache_salt}, self._vocab_size)
        salt = self._build.salt(options.cache_salt)
        return [Scoring(token_ids, salt, options.top_logprobs) for token_ids in for_each(prompts, self._read)]

    def _streamed(self, prompts: Prompts, events: bool, given: dict[str, Any]) -> list[Generation]:
        if not events:
            self._read.need_codec("stream text")
        listed, several = as_many(prompts)
        options = resolve(self._defaults, given, self._vocab_size)
        if options.num_beams > 1:
            raise RequestError("a beam search cannot be streamed. Pass num_beams=1, or use generate.")
        if not events and (several or options.num_return_sequences > 1):
            raise RequestError("a stream is one text. For several, pass events=True, or use generate.")
        generations: list[Generation] = []
        for request in chain.from_iterable(for_each(listed, partial(self._requests, options, given))):
            assert isinstance(request, Generation)
            self._engine.check_fits(request.group)
            request.stream_index = len(generations)
            generations.append(request)
        return generations

    def _requests(self, options: Options, given: dict[str, Any], prompt: object) -> Sequence[Generation | BeamSearch]:
        return self._build(self._guesser, options, given, prompt)

    def _guesser(self, options: Options) -> Guesser | None:
        if options.draft_model is None:
            return PromptLookup(options.prompt_lookup_num_tokens) if options.prompt_lookup_num_tokens else None
        given = options.draft_model
        if isinstance(given, str | os.PathLike):
            path = os.path.realpath(given)
            with self._loading_draft:
                if path not in self._drafts:
                    self._drafts[path] = self._checked_draft(self._load_draft(path))
            given = self._drafts[path]
        draft = self._checked_draft(given)
        return Draft(
            draft._engine,
            options.num_assistant_tokens,
            draft.max_length,
            draft._reuses_prefixes,
            draft._vocab_size,
            asker_vocab_size=self._vocab_size,
        )

    def _checked_draft(self, draft: object) -> "Model":
        if not isinstance(draft, Model) or draft is self:
            raise RequestError("draft_model is another language model: a bundle's path, or a loaded one.")
        if draft._read.codec and self._read.codec:
            is_alike = draft._read.codec.vocabulary_hash == self._read.codec.vocabulary_hash
        else:
            is_alike = draft._vocab_size == self._vocab_size
        if not is_alike:
            raise RequestError("the draft model has another vocabulary. Choose one with this model's tokenizer.")
        return draft


async def _in_a_thread(function: Callable[..., T], *arguments: object) -> T:
    import asyncio  # slow to import, for a program that has no event loop

    return await asyncio.to_thread(function, *arguments)


def _pieces(stream: Generator[Event]) -> Generator[str]:
    with closing(stream):
        for event in stream:
            if event.text:
                yield event.text


def _is_list_of_chats(messages: object) -> bool:
    return isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
