"""/v1/completions"""

import asyncio
import codecs
from contextlib import aclosing
from typing import Literal

from twostroke.runtime.events import Score, Usage
from twostroke.server import chunks
from twostroke.server.errors import ApiError
from twostroke.server.exchange import Call, Json, Stream
from twostroke.server.fields import Natural, Prompt, listed_prompts, parse
from twostroke.server.generating import LEAST_LOGPROB, Alternatives, GenerationRequest, Run
from twostroke.server.response_format import ResponseFormat, schema_of
from twostroke.server.vocabulary import Vocabulary

_LOGPROB_LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: Natural = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    response_format: ResponseFormat | None = None


async def complete(call: Call, body: Json) -> Json | Stream:
    request = parse(body, CompletionRequest)
    if not request.max_tokens and not request.echo:
        raise ApiError("max_tokens may be 0 only with echo.", "max_tokens")
    prompts = listed_prompts(request.prompt, "prompt")
    completion = _Completion(Run(call, request, len(prompts)), request, prompts)
    heading = completion.run.heading("cmpl-", "text_completion")
    if request.stream:
        return chunks.streamed(heading, completion.choices(), completion.usage, request.stream_options)
    return await chunks.whole(heading, completion.choices(), completion.usage, _join)


class _Completion:
    def __init__(self, run: Run, request: CompletionRequest, prompts: list[Prompt]) -> None:
        self.run = run
        self._request = request
        self._prompts = prompts
        self._scores: list[Score] = []

    def usage(self) -> Usage:
        if self._request.max_tokens:
            return self.run.usage()
        return Usage(sum(len(score.token_ids) for score in self._scores), completion_tokens=0, cached_tokens=0)

    async def choices(self) -> chunks.Choices:
        request = self._request
        model = self.run.served.model
        vocabulary = self.run.served.vocabulary
        alternatives = request.logprobs or 0
        if request.echo and request.logprobs is not None:
            tokens = sum(min(len(prompt), model.max_length) for prompt in self._prompts)  # a character counts as one
            self.run.hold_logprobs(request.n * tokens * (1 + alternatives))
        if request.echo and (request.logprobs is not None or not request.max_tokens):
            self._scores = await model.ascore(self._prompts, alternatives, self.run.salt)
        if not request.max_tokens:
            for index in range(self.run.count):
                echo = await asyncio.to_thread(self._echo, index, _Logprobs(vocabulary))
                yield echo | {"finish_reason": "length"}
            return

        options = {"logprobs": request.logprobs is not None, "top_logprobs": alternatives}
        events = self.run.events(
            self._prompts, max_new_tokens=request.max_tokens, json_schema=schema_of(request.response_format), **options
        )
        begun: dict[int, _Logprobs] = {}
        async with aclosing(events):
            async for event in events:
                if event.index not in begun:
                    begun[event.index] = _Logprobs(vocabulary)
                    if request.echo:
                        yield await asyncio.to_thread(self._echo, event.index, begun[event.index])
                logprobs = None
                if event.logprob is not None:
                    logprobs = begun[event.index].of_new_token(event.token_id, event.logprob, event.top_logprobs)
                text = event.text if model.tokenizer else vocabulary.text([event.token_id])
                if text or logprobs or event.finish_reason:
                    yield {
                        "index": event.index,
                        "text": text,
                        "logprobs": logprobs,
                        "finish_reason": event.finish_reason,
                    }

    def _echo(self, index: int, logprobs: "_Logprobs") -> Json:
        number = index // self._request.n
        prompt = self._prompts[number]
        text = prompt if isinstance(prompt, str) else self.run.served.vocabulary.text(prompt)
        lists = None if self._request.logprobs is None else logprobs.of_prompt(self._scores[number], text)
        return {"index": index, "text": text, "logprobs": lists, "finish_reason": None}


class _Logprobs:
    """OpenAI's four lists, for the successive tokens of one choice."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._offset = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of_prompt(self, score: Score, text: str) -> Json:
        lists: Json = {name: [] for name in _LOGPROB_LISTS}
        logprobs = [None, *score.logprobs]
        alternatives = [{}, *(score.top_logprobs or [{}] * len(score.logprobs))]
        for token, logprob, others in zip(score.token_ids, logprobs, alternatives, strict=True):
            self._add(lists, token, logprob, others)
            piece = self._utf8.decode(self._vocabulary.bytes_of(token))
            # The tokenizer may have added the token, or a space before it.
            if text.startswith(piece, self._offset):
                self._offset += len(piece)
            elif text.startswith(piece[1:], self._offset):
                self._offset += len(piece) - 1
        self._offset = len(text)
        return lists

    def of_new_token(self, token: int, logprob: float, alternatives: dict[int, float] | None) -> Json:
        lists: Json = {name: [] for name in _LOGPROB_LISTS}
        self._add(lists, token, logprob, alternatives)
        if token not in self._vocabulary.special:
            self._offset += len(self._utf8.decode(self._vocabulary.bytes_of(token)))
        return lists

    def _add(self, lists: Json, token: int, logprob: float | None, alternatives: dict[int, float] | None) -> None:
        top: dict[str, float] | None = None
        if logprob is not None:
            logprob = max(logprob, LEAST_LOGPROB)
            top = {}
            for each, value in {**(alternatives or {}), token: logprob}.items():
                top.setdefault(self._vocabulary.name(each), max(value, LEAST_LOGPROB))  # two may read the same
        lists["tokens"].append(self._vocabulary.name(token))
        lists["token_logprobs"].append(logprob)
        lists["top_logprobs"].append(top)
        lists["text_offset"].append(self._offset)


def _join(pieces: list[Json]) -> Json:
    choice = pieces[-1] | {"text": "".join(piece["text"] for piece in pieces)}
    if choice["logprobs"]:
        choice["logprobs"] = {
            name: [value for piece in pieces for value in piece["logprobs"][name]] for name in _LOGPROB_LISTS
        }
    return choice
