"""From OpenAI's messages and tools to a conversation for the Python API."""

from itertools import takewhile
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from twostroke.errors import brief
from twostroke.runtime.model import Model
from twostroke.server.errors import ApiError
from twostroke.server.exchange import Json
from twostroke.server.fields import Fields, parse
from twostroke.text.messages import text_of
from twostroke.text.values import without_nulls

Role = Literal["system", "developer", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Tools = Annotated[list[dict[str, Any]], Meta(max_length=512)]
Variables = dict[str, bool | int | float | str | None]


class TextPart(Fields, kw_only=True):
    type: Literal["text"]
    text: str


class CalledFunction(Fields, kw_only=True):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai package adds it


class ToolCall(Fields, kw_only=True):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction
    index: int | None = None  # left over from a stream


class Message(Fields, kw_only=True):
    role: Role
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # A reply that a client sends back as it got it has these too.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: Annotated[list[Any], Meta(max_length=0)] | None = None
    parsed: Any = None


class Function(Fields, kw_only=True):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields, kw_only=True):
    type: Literal["function"]
    function: Function


def template_messages(messages: list[Message], field: str) -> list[Json]:
    """As transformers' templates expect them."""
    names: dict[str | None, str] = {}  # of the functions that were called, by the call's id
    converted = []
    for message in messages:
        own: Json = {"role": "system" if message.role == "developer" else message.role}
        if message.content is None and message.role != "assistant":
            raise ApiError(f"a {message.role} message in {field} has no content.", field)
        own["content"] = msgspec.to_builtins(message.content) or ""
        own["name"] = message.name
        own["reasoning_content"] = message.reasoning_content or message.reasoning
        if message.tool_calls:
            own["tool_calls"] = [_template_call(call, field) for call in message.tool_calls]
            names |= {call.id: call.function.name for call in message.tool_calls}
        if message.role == "tool":
            own["tool_call_id"] = message.tool_call_id
            own["name"] = message.name or names.get(message.tool_call_id)
        converted.append(own)
    return _with_one_system_message(converted)


def tool_arguments(tools: list[Json] | None, choice: str | Json | None, parallel: bool | None) -> Json:
    for index, tool in enumerate(tools or []):
        parse(tool, Tool, f"tools[{index}]")
    if not tools:
        if choice not in (None, "auto", "none"):
            raise ApiError("tool_choice asks for a call, and there are no tools.", "tool_choice")
        return {}
    return without_nulls({"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel})


def template_variables(model: Model, given: Variables, effort: Effort | None, effort_field: str) -> Json:
    """Only those that the model's own template reads, so that no client can choose a template or an option."""
    known = model.template_variables
    for name in given:
        if name not in known:
            message = f"chat_template_kwargs may set {', '.join(sorted(known))}, and not {brief(name)}."
            raise ApiError(message, "chat_template_kwargs")
    if effort is None:
        return given
    if effort == "none":  # the model refuses it if its template cannot turn reasoning off
        turned_off = {"reasoning_effort": effort, "enable_thinking": False}
        for name, value in turned_off.items():
            if given.get(name, value) != value:
                message = f'{effort_field}="none" contradicts {name} in chat_template_kwargs. Pass only one.'
                raise ApiError(message, effort_field)
        return given | turned_off
    if "reasoning_effort" in known:
        return {"reasoning_effort": effort, **given}
    raise ApiError(f'this model has no levels of effort. Leave {effort_field} out, or pass "none".', effort_field)


def _with_one_system_message(messages: list[Json]) -> list[Json]:
    """Joins those at the start, since many templates show only one."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    if len(leading) < 2:
        return messages
    texts = [text_of(message["content"]) for message in leading]
    joined = leading[0] | {"content": "\n\n".join(filter(None, texts))}
    return [joined, *messages[len(leading) :]]


def _template_call(call: ToolCall, field: str) -> Json:
    try:
        arguments = msgspec.json.decode(call.function.arguments or "{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the arguments of a tool call in {field} are not a JSON object: {error}.", field) from None
    identity = {} if call.id is None else {"id": call.id}
    return {**identity, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
