"""/v1/responses, with nothing stored: each request carries its whole conversation."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

import msgspec

from twostroke.runtime.events import Event, Usage
from twostroke.server.conversation import (
    Effort,
    Function,
    Tools,
    Variables,
    template_messages,
    template_variables,
    tool_arguments,
)
from twostroke.server.errors import as_api_error
from twostroke.server.exchange import Call, Json, Stream, event
from twostroke.server.fields import Count, Fields, parse
from twostroke.server.generating import MAX_ITEMS, Alternatives, GenerationRequest, Run, new_id
from twostroke.server.response_format import JsonObject, NamedSchema, PlainText, schema_of
from twostroke.server.response_input import input_messages
from twostroke.server.response_output import Notice, Output
from twostroke.text.chat import Conversation
from twostroke.text.values import without_nulls

_REPEATED = (
    *("instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls", "reasoning", "top_logprobs"),
    *("truncation", "background", "store", "user", "safety_identifier", "prompt_cache_key"),
)


class _SchemaFormat(NamedSchema, kw_only=True, tag="json_schema"):
    pass


class _Text(Fields, kw_only=True, omit_defaults=True):
    format: PlainText | JsonObject | _SchemaFormat | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Fields, kw_only=True):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # the reasoning itself is given


class _FunctionTool(Function, kw_only=True):
    type: Literal["function"]


class _NamedTool(Fields, kw_only=True):
    type: Literal["function"]
    name: str


class ResponseRequest(GenerationRequest, kw_only=True):
    input: str | Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_ITEMS)]
    instructions: str | None = None
    n: Literal[1] = 1
    max_output_tokens: Count | None = None
    tools: Tools = []  # noqa: RUF012 (msgspec copies it)
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] | None = None
    top_logprobs: Alternatives = 0
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    chat_template_kwargs: Variables = {}  # noqa: RUF012


async def respond(call: Call, body: Json) -> Json | Stream:
    request = parse(body, ResponseRequest)
    run = Run(call, request)
    messages = template_messages(input_messages(request.input, request.instructions), "input")
    effort = request.reasoning.effort
    variables = template_variables(run.served.model, request.chat_template_kwargs, effort, "reasoning.effort")
    text_format = request.text.format
    events = run.events(
        [Conversation(messages, variables | _tool_arguments(request))],
        max_new_tokens=request.max_output_tokens,
        fill_context=True,
        logprobs="message.output_text.logprobs" in (request.include or []),
        top_logprobs=request.top_logprobs,
        json_schema=text_format.schema if isinstance(text_format, _SchemaFormat) else schema_of(text_format),
    )
    response = _begun(run, request)
    notices = _notices(events, run, response)
    if request.stream:
        return _streamed(notices, response)
    async with aclosing(notices):
        async for _, fields in notices:
            response = fields.get("response", response)
    return response


def _tool_arguments(request: ResponseRequest) -> Json:
    """In a chat's form, which nests each function."""
    tools = []
    for index, tool in enumerate(request.tools):
        parse(tool, _FunctionTool, f"tools[{index}]")
        function = without_nulls(tool)
        del function["type"]
        tools.append({"type": "function", "function": function})
    choice = request.tool_choice
    nested = choice if isinstance(choice, str) else {"type": "function", "function": {"name": choice.name}}
    return tool_arguments(tools, nested, request.parallel_tool_calls)


def _begun(run: Run, request: ResponseRequest) -> Json:
    """A response repeats its request's settings."""
    sampling = {"temperature": 1.0, "top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    for name, usual in sampling.items():
        given = getattr(request, name)
        sampling[name] = run.served.defaults.get(name, usual) if given is None else given
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": run.created,
        "model": run.served.name,
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage", "previous_response_id")),
        **{name: getattr(request, name) for name in _REPEATED},
        **sampling,
        "tools": [dict.fromkeys(("description", "parameters", "strict")) | tool for tool in request.tools],
        "text": {"format": request.text.format or PlainText()},
        "metadata": request.metadata or {},
        "max_tool_calls": None,
        "service_tier": "default",
    }


async def _notices(events: AsyncGenerator[Event, None], run: Run, begun: Json) -> AsyncGenerator[Notice, None]:
    output = Output(run.served.vocabulary)
    last = None
    async with aclosing(events):
        async for each in events:
            if last is None:
                yield "created", {"response": begun}
                yield "in_progress", {"response": begun}
            last = each
            for notice in output.add(each):
                yield notice
    assert last is not None
    status = "completed" if last.finish_reason == "stop" else "incomplete"
    for notice in output.end(status):
        yield notice
    ended = {**begun, "status": status, "output": output.items, "usage": _usage_json(run.usage())}
    if status == "completed":
        ended["completed_at"] = int(time.time())
    else:
        ended["incomplete_details"] = {"reason": "max_output_tokens"}
    yield status, {"response": ended}


async def _streamed(notices: AsyncGenerator[Notice, None], begun: Json) -> Stream:
    count = 0

    def encoded(name: str, fields: Json) -> bytes:
        return event({"type": f"response.{name}", "sequence_number": count, **fields}, f"response.{name}")

    try:
        async with aclosing(notices):
            async for name, fields in notices:
                yield encoded(name, fields)
                count += 1
    except Exception as error:
        if not count:
            raise
        failure = {"code": "server_error", "message": str(as_api_error(error))}
        yield encoded("failed", {"response": {**begun, "status": "failed", "error": failure}})


def _usage_json(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
