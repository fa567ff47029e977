"""Makes the requests for a prompt and its options, on the caller's thread."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from twostroke.errors import ContextLengthError
from twostroke.runtime.batch import Limits
from twostroke.runtime.engine import Engine
from twostroke.runtime.json_schema import JsonCompiler, JsonDocument
from twostroke.runtime.options import (
    LONG_ANSWER,
    SHORT_ANSWER,
    Options,
    count_new_tokens,
    ending_by_grammar,
    refuse_with_beams,
)
from twostroke.runtime.prompts import PromptReader
from twostroke.runtime.requests.beams import BeamSearch
from twostroke.runtime.requests.generation import Generation
from twostroke.runtime.sampling import nth_seed
from twostroke.runtime.sequences import TokenSequence
from twostroke.runtime.speculation import Guesser
from twostroke.text.chat import Conversation
from twostroke.text.replies.expect import call_tokens, expected_reply
from twostroke.text.replies.format import Expected
from twostroke.text.replies.grammar import reply_grammar
from twostroke.text.replies.stream import ReplyStream
from twostroke.text.stream import TextSink, TextStream


class RequestBuilder:
    def __init__(self, read: PromptReader, engine: Engine, limits: Limits, vocab_size: int) -> None:
        self._read = read
        self._engine = engine
        self._limits = limits
        self._compiling = threading.Lock()
        self._compilers = lru_cache(maxsize=4)(partial(_new_compiler, read, vocab_size))

    def __call__(
        self, guesser: Callable[[Options], Guesser | None], options: Options, given: dict[str, Any], prompt: object
    ) -> Sequence[Generation | BeamSearch]:
        self._engine.check_process()  # before any lock, which a fork may have copied while it was held
        token_ids = self._read(prompt, options.bos_token_id)
        new_tokens = self._new_tokens(options, given, len(token_ids), isinstance(prompt, Conversation))
        expected = self._expected(prompt, token_ids, options)
        options = _adapted(options, expected)
        refused = self._read.refused_token
        if refused is not None and refused not in options.end_tokens:  # the next step would read it
            options = replace(options, suppress_tokens=[*options.suppress_tokens, refused])
        salt = self.salt(options.cache_salt)
        codec = self._read.need_codec("find stop strings") if options.stop_strings else self._read.codec
        text = TextStream(codec, token_ids, options.stop_strings, options.skip_special_tokens) if codec else None
        new_reply = None
        if expected and codec:
            new_reply = partial(
                ReplyStream, expected, codec, token_ids, options.stop_strings, options.skip_special_tokens
            )
        if options.num_beams > 1:
            return [BeamSearch(TokenSequence.of_prompt(token_ids, salt), new_tokens, options, text, new_reply)]

        first_document = self._document(options, expected)
        requests = []
        for index in range(options.num_return_sequences):
            own = options if options.seed is None else replace(options, seed=nth_seed(options.seed, index))
            document = first_document.copy() if first_document else None
            sink: TextSink | None = document or (text.copy() if text else None)
            if new_reply:
                sink = new_reply(document)
            sequence = TokenSequence.of_prompt(token_ids, salt)
            requests.append(Generation(sequence, new_tokens, own, sink, guesser(options), document))
        return requests

    def salt(self, cache_salt: str = "") -> bytes | None:
        return f"shared {cache_salt}".encode(errors="surrogatepass") if self._limits.prefix_reuse else None

    def _new_tokens(self, options: Options, given: dict[str, Any], prompt_length: int, is_chat: bool) -> int:
        room = self._limits.max_length - prompt_length
        default_length = LONG_ANSWER if is_chat else SHORT_ANSWER
        cache_room = self._engine.room_after(prompt_length, options.num_beams)  # a default stops there too
        new_tokens = count_new_tokens(options, given, prompt_length, min(room, cache_room), default_length)
        if new_tokens > room:
            or_ask_for_less = f", or lower max_new_tokens to {room:,}" if room else ""
            raise ContextLengthError(
                f"the prompt has {prompt_length:,} tokens and asks for {new_tokens:,} more, and {self._read.holds}. "
                f"Shorten the prompt{or_ask_for_less}."
            )
        return new_tokens

    def _expected(self, prompt: object, token_ids: list[int], options: Options) -> Expected | None:
        if not isinstance(prompt, Conversation):
            return None
        codec = self._read.need_codec("read a chat")
        return expected_reply(prompt, self._read.need_chat(), codec, token_ids, options.json_schema is not None)

    def _document(self, options: Options, expected: Expected | None) -> JsonDocument | None:
        """What keeps the text to a grammar, if it has one."""
        if expected and (expected.needs_call or expected.is_json):
            grammar = reply_grammar(expected, options.json_schema, options.end_tokens)
            subject = "a tool's schema" if expected.needs_call else "json_schema"
            if expected.tools and not expected.needs_call:
                subject += " or a tool's schema"
            compiler = self._compiler(frozenset(expected.format.marks.of_token))
            return compiler.follow(grammar, options.end_tokens, subject)
        if options.json_schema is not None:
            return self._compiler(frozenset())(options.json_schema, options.end_tokens)
        return None

    def _compiler(self, markers: frozenset[int]) -> JsonCompiler:
        with self._compiling:
            return self._compilers(markers)


def _new_compiler(read: PromptReader, vocab_size: int, markers: frozenset[int]) -> JsonCompiler:
    """Not a method: the cache would then keep its builder, and so a dropped model's weights, in a cycle."""
    return JsonCompiler(read.need_codec("follow a JSON schema"), vocab_size, markers)


def _adapted(options: Options, expected: Expected | None) -> Options:
    if options.logits_processors:  # they run on the worker's thread, and still see the caller's context variables
        run = contextvars.copy_context().run
        options = replace(options, logits_processors=[partial(run, each) for each in options.logits_processors])
    if expected is None:
        return options
    if options.num_beams > 1:
        _check_beams(options, expected)
    if expected.needs_call:
        return ending_by_grammar(options)
    if not expected.tools:  # the prompt may show tools that tool_choice forbids
        return replace(options, suppress_tokens=[*options.suppress_tokens, *call_tokens(expected.format)])
    return options


def _check_beams(options: Options, expected: Expected) -> None:
    clashes = {
        "a tool_choice that asks for a call": expected.needs_call,
        "parallel_tool_calls=False": expected.is_one_call and bool(expected.tools),
        "stop, in a chat with tools or reasoning": bool(options.stop_strings),
    }
    refuse_with_beams(options, clashes)
