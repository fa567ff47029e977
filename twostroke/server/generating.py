"""What the three ways to ask for text have in common: the sampling fields, the run, and its usage."""

import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from twostroke.runtime.events import Event, Usage
from twostroke.runtime.model import AnyPrompt
from twostroke.server.errors import ApiError
from twostroke.server.exchange import Call, Json
from twostroke.server.fields import Fields, ModelRequest, Natural
from twostroke.server.models import ServedDecoder
from twostroke.text.values import without_nulls

MAX_SEQUENCES = 128  # of one request: its prompts times n
MAX_LOGPROBS = 2**20  # that are held for one answer, alternatives included
MAX_ITEMS = 16_384  # of a conversation
LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity

Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1000)]

# Fields whose names and meanings are those of the Python API's options.
_AS_THEY_ARE = ("top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens")


class StreamOptions(Fields, kw_only=True):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None
    continuous_usage_stats: bool | None = None  # vLLM's


class GenerationRequest(ModelRequest, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=32)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[dict[Natural, Bias], Meta(max_length=1024)] | None = None
    # OpenAI's, which change no answer.
    metadata: dict[str, Any] | None = None
    store: Literal[False] = False
    safety_identifier: str | None = None
    service_tier: Literal["auto", "default"] = "auto"
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    client_metadata: dict[str, Any] | None = None
    # vLLM's.
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    min_tokens: Natural | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=1000)] = ""


class Run:
    """One request's sequences, in the order of their prompts and then of their samples."""

    def __init__(self, call: Call, request: GenerationRequest, prompt_count: int = 1) -> None:
        self.served = call.service.models.find(request.model, ServedDecoder)
        self.salt = f"{call.tenant} {request.cache_salt}"
        self.count = prompt_count * request.n
        self.created = int(time.time())
        most = min(MAX_SEQUENCES, call.service.settings.max_queue)
        if self.count > most:
            raise ApiError(f"the prompts times n come to {self.count:,}, and the limit is {most}. Ask for fewer.", "n")
        call.hold(self.count)
        self._call = call
        self._request = request
        self._tokens = 0
        self._logprobs = 0
        self._usages: dict[int, Usage] = {}

    async def events(self, prompts: Sequence[AnyPrompt], **own_options: Any) -> AsyncGenerator[Event, None]:
        options = self._options() | own_options
        if options.get("json_schema") is not None:
            for name in "stop", "ignore_eos":
                if getattr(self._request, name):
                    raise ApiError(f"{name} cannot apply to JSON, which ends where it is whole. Leave it out.", name)
        copies = 1 if options["do_sample"] else self._request.n  # greedy answers are all the same
        options["num_return_sequences"] = self._request.n // copies
        metrics = self._call.service.metrics
        first_token = metrics.first_token.labels(self.served.name)
        between_tokens = metrics.between_tokens.labels(self.served.name)
        latest: dict[int, float] = {}
        try:
            async with aclosing(self.served.model.astream(prompts, events=True, **options)) as events:
                async for event in events:
                    now = time.perf_counter()
                    if event.index in latest:
                        between_tokens.observe(now - latest[event.index])
                    else:
                        first_token.observe(now - self._call.arrived)
                    latest[event.index] = now
                    for index in range(event.index * copies, (event.index + 1) * copies):
                        self._count(index, event)
                        yield event if copies == 1 else replace(event, index=index)
        finally:
            usage = self.usage()
            metrics.tokens.labels(self.served.name, "prompt").inc(usage.prompt_tokens)
            metrics.tokens.labels(self.served.name, "cached").inc(usage.cached_tokens)
            metrics.tokens.labels(self.served.name, "completion").inc(usage.completion_tokens)

    def hold_logprobs(self, count: int) -> None:
        self._logprobs += count
        if self._logprobs > MAX_LOGPROBS:
            message = f"the answer would hold over {MAX_LOGPROBS:,} log-probabilities. Ask for fewer at a time."
            raise ApiError(message, "logprobs")

    def usage(self) -> Usage:
        """So far. A prompt counts once, when its first sample has ended."""
        firsts = [usage for index, usage in self._usages.items() if index % self._request.n == 0]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in firsts),
            completion_tokens=self._tokens,
            cached_tokens=sum(usage.cached_tokens for usage in firsts),
            reasoning_tokens=sum(usage.reasoning_tokens for usage in self._usages.values()),
        )

    def heading(self, prefix: str, kind: str) -> Json:
        return {"id": new_id(prefix), "object": kind, "created": self.created, "model": self.served.name}

    def _count(self, index: int, event: Event) -> None:
        self._tokens += 1
        if event.usage:
            self._usages[index] = event.usage
        if event.logprob is not None and not self._request.stream:
            self.hold_logprobs(1 + len(event.top_logprobs or ()))

    def _options(self) -> dict[str, Any]:
        """Each is named here, so that a client can set no other."""
        request = self._request
        defaults = self.served.defaults
        options: dict[str, Any] = {"num_beams": 1, "cache_salt": self.salt}
        given = {name: getattr(request, name) for name in _AS_THEY_ARE}
        given |= {"logit_bias": request.logit_bias, "min_new_tokens": request.min_tokens}
        options |= without_nulls(given)
        options["top_k"] = (defaults.get("top_k") or 0) if request.top_k is None else max(request.top_k, 0)
        if request.temperature is None:
            options["do_sample"] = defaults.get("do_sample") is not False and defaults.get("temperature") != 0
        else:
            options["do_sample"] = request.temperature > 0
            options["temperature"] = request.temperature
        if request.seed is not None:
            options["seed"] = request.seed % 2**64
        if request.stop is not None:
            stops = [request.stop] if isinstance(request.stop, str) else request.stop
            options["stop"] = [stop for stop in stops if stop]
        if request.ignore_eos:
            options["eos_token_id"] = []
        return options


def usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
