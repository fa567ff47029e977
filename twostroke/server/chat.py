"""/v1/chat/completions"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from msgspec import Meta

from twostroke.runtime.events import Event, ToolCallPiece
from twostroke.server import chunks
from twostroke.server.conversation import (
    Effort,
    Message,
    Tools,
    Variables,
    template_messages,
    template_variables,
    tool_arguments,
)
from twostroke.server.errors import ApiError
from twostroke.server.exchange import Call, Json, Stream
from twostroke.server.fields import Count, parse
from twostroke.server.generating import LEAST_LOGPROB, MAX_ITEMS, Alternatives, GenerationRequest, Run
from twostroke.server.response_format import ResponseFormat, schema_of
from twostroke.server.vocabulary import Vocabulary
from twostroke.text.chat import Conversation
from twostroke.text.replies.parser import new_call_id


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_ITEMS)]
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None  # its older name
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat | None = None
    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] | None = None
    verbosity: Literal["medium"] = "medium"
    # vLLM's.
    chat_template_kwargs: Variables = {}  # noqa: RUF012 (msgspec copies it)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


async def chat(call: Call, body: Json) -> Json | Stream:
    request = parse(body, ChatRequest)
    if request.top_logprobs and not request.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    run = Run(call, request)
    model = run.served.model
    arguments = {
        **template_variables(model, request.chat_template_kwargs, request.reasoning_effort, "reasoning_effort"),
        **tool_arguments(request.tools, request.tool_choice, request.parallel_tool_calls),
    }
    for name in "add_generation_prompt", "continue_final_message":
        if getattr(request, name) is not None:
            arguments[name] = getattr(request, name)
    events = run.events(
        [Conversation(template_messages(request.messages, "messages"), arguments)],
        max_new_tokens=request.max_completion_tokens or request.max_tokens,
        fill_context=True,
        logprobs=request.logprobs,
        top_logprobs=request.top_logprobs,
        json_schema=schema_of(request.response_format),
    )
    choices = _choices(events, run.served.vocabulary)
    if request.stream:
        heading = run.heading("chatcmpl-", "chat.completion.chunk")
        return chunks.streamed(heading, choices, run.usage, request.stream_options)
    return await chunks.whole(run.heading("chatcmpl-", "chat.completion"), choices, run.usage, _join)


def token_logprobs(event: Event, vocabulary: Vocabulary) -> list[Json]:
    """Its one entry, if they were asked for and it is part of the reply."""

    def entry(token: int, logprob: float) -> Json:
        data = list(vocabulary.bytes_of(token))
        return {"token": vocabulary.name(token), "logprob": max(logprob, LEAST_LOGPROB), "bytes": data}

    is_end_token = event.finish_reason == "stop" and event.token_id in vocabulary.special
    if event.logprob is None or is_end_token:
        return []
    alternatives = [entry(token, logprob) for token, logprob in (event.top_logprobs or {}).items()]
    return [entry(event.token_id, event.logprob) | {"top_logprobs": alternatives}]


async def _choices(events: AsyncGenerator[Event, None], vocabulary: Vocabulary) -> chunks.Choices:
    begun = set()
    has_called = set()
    async with aclosing(events):
        async for event in events:
            delta: Json = {}
            if event.index not in begun:
                begun.add(event.index)
                delta = {"role": "assistant", "content": ""}
            if event.text:
                delta["content"] = event.text
            if event.reasoning:  # clients read one name or the other
                delta["reasoning"] = event.reasoning
                delta["reasoning_content"] = event.reasoning
            if event.tool_calls:
                has_called.add(event.index)
                delta["tool_calls"] = list(map(_call_delta, event.tool_calls))
            entries = token_logprobs(event, vocabulary)
            if delta or entries:
                logprobs = {"content": entries, "refusal": None} if entries else None
                yield {"index": event.index, "delta": delta, "logprobs": logprobs, "finish_reason": None}
            if event.finish_reason:
                is_call = event.finish_reason == "stop" and event.index in has_called
                reason = "tool_calls" if is_call else event.finish_reason
                yield {"index": event.index, "delta": {}, "logprobs": None, "finish_reason": reason}


def _call_delta(piece: ToolCallPiece) -> Json:
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": new_call_id(), "type": "function", "function": function}


def _join(pieces: list[Json]) -> Json:
    deltas = [piece["delta"] for piece in pieces]
    content = "".join(delta.get("content", "") for delta in deltas)
    message: Json = {"role": "assistant", "content": content, "refusal": None, "annotations": []}
    reasoning = "".join(delta.get("reasoning", "") for delta in deltas)
    if reasoning:
        message["reasoning"] = reasoning
        message["reasoning_content"] = reasoning
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    if calls:
        message["tool_calls"] = [{"id": call["id"], "type": "function", "function": call["function"]} for call in calls]
        message["content"] = content or None
    entries = [entry for piece in pieces if piece["logprobs"] for entry in piece["logprobs"]["content"]]
    return {
        "index": pieces[-1]["index"],
        "message": message,
        "logprobs": {"content": entries, "refusal": None} if entries else None,
        "finish_reason": pieces[-1]["finish_reason"],
    }
