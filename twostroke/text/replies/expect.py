"""What a chat's reply may hold, from its tools, its tool_choice and its template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from twostroke.errors import RequestError, brief
from twostroke.text.chat import ChatEncoder, Conversation
from twostroke.text.codec import Codec
from twostroke.text.messages import REASONING
from twostroke.text.replies.format import Checks, Expected, ReplyFormat, Start, Tools
from twostroke.text.replies.strict import ArgumentCheck
from twostroke.text.tools import tool_schemas
from twostroke.text.values import plain_data

_NAME = re.compile(r"[\w.-]+")
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
_ENDING = 64  # tokens of a prompt that hold any marker at its end


def expected_reply(
    chat: Conversation, encoder: ChatEncoder, codec: Codec, prompt: Sequence[int], is_json: bool
) -> Expected | None:
    """None if the reply can only be plain text."""
    arguments = chat.arguments
    choice = arguments.get("tool_choice")
    is_parallel = arguments.get("parallel_tool_calls")
    if not isinstance(is_parallel, bool | None):
        raise RequestError("parallel_tool_calls is True or False.")
    is_named = isinstance(choice, Mapping)
    is_keyword = isinstance(choice, str) and choice in ("auto", "none", "required")
    if not (choice is None or is_named or is_keyword):
        raise RequestError(f"tool_choice is {_CHOICES}, not {brief(choice)}.")

    tools = {} if choice == "none" else _offered(arguments.get("tools"))
    needs_call = is_named or choice == "required"
    if needs_call and not tools:
        raise RequestError("tool_choice asks for a call, and there are no tools. Pass tools, or leave tool_choice out.")
    if is_named:
        tools = _named(choice, tools)

    found = encoder.reply_format(arguments)
    if tools and not found.calls:
        raise RequestError(
            f"tools cannot be used: this model's chat template {found.why_no_calls}. "
            'Leave tools out, pass tool_choice="none", or pass another chat_template.'
        )
    if not found.calls and not found.reasoning_close:
        return None
    start = _start(found, arguments.get("continue_final_message"), codec.decode(prompt[-_ENDING:]))
    if found.reasoning_close and arguments.get("reasoning_effort") == "none":
        _check_reasoning_is_off(start, encoder.turns_reasoning_off(arguments))
    is_one_call = is_named or is_parallel is False
    has_grammar = needs_call or is_json
    checks = _strict_checks(arguments.get("tools"), tools) if tools and not has_grammar else {}
    return Expected(found, start, tools, needs_call, is_one_call, is_json, checks)


def call_tokens(found: ReplyFormat) -> list[int]:
    """The token that starts a call, if there is one that starts nothing else."""
    return [found.marks.token(found.call_mark)] if found.call_mark else []


def _start(found: ReplyFormat, continued: object, ending: str) -> Start:
    start = found.start_after(found.marks.mark(ending))
    if not continued or start is Start.REASONING:
        return start
    return Start.MID_REASONING if continued in REASONING and found.reasoning_close else Start.MID_ANSWER


def _check_reasoning_is_off(start: Start, is_switched_off: bool) -> None:
    is_open = start in (Start.REASONING, Start.MID_REASONING)
    may_open = start is Start.FRESH and not is_switched_off
    if is_open or may_open:
        raise RequestError(
            'reasoning_effort="none" cannot be honoured: the chat template still lets this model reason. '
            "Leave the effort out."
        )


def _functions(given: object) -> list[Any]:
    return [tool.get("function", tool) for tool in plain_data(tool_schemas(given) or [], "tools")]


def _strict_checks(given: object, tools: Tools) -> Checks:
    checks: Checks = {}
    for function in _functions(given):
        name = function["name"]
        if function.get("strict") is not True:
            continue
        try:
            checks[name] = ArgumentCheck(tools[name])
        except RequestError as error:
            raise RequestError(
                f"in tools, {name} is strict, and its parameters cannot be checked: {error} Mend them, or drop strict."
            ) from None
    return checks


def _offered(given: object) -> Tools:
    tools: Tools = {}
    for function in _functions(given):
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise RequestError(f"each of tools needs a name of letters, digits, _, - and dots, not {brief(name)}.")
        if name in tools:
            raise RequestError(f"tools has two named {name}. Give each its own name.")
        parameters = function.get("parameters")
        if not isinstance(parameters, dict | None):
            raise RequestError(f"in tools, the parameters of {name} must be a JSON schema, as a dict.")
        tools[name] = parameters or {}
    return tools


def _named(choice: Any, tools: Tools) -> Tools:
    function = choice.get("function")
    name = function.get("name") if isinstance(function, Mapping) else None
    if choice.get("type") != "function" or not isinstance(name, str):
        raise RequestError(f"tool_choice is {_CHOICES}, not {brief(choice)}.")
    if name not in tools:
        raise RequestError(f"tool_choice names {brief(name)}, which is not in tools. Choose from {brief(list(tools))}.")
    return {name: tools[name]}
