"""Rewrites the earlier tool calls of a chat, where its template cannot show them as they were given."""

from collections.abc import Callable
from typing import Any

from twostroke.errors import RequestError
from twostroke.text.messages import REASONING, RESULT_ROLES, Message, text_of
from twostroke.text.replies.format import ReplyFormat


def fit_calls(messages: list[Message], learn_format: Callable[[], ReplyFormat]) -> list[Message]:
    """Most chats need no rewriting on any template, and for those the format is not learned."""
    if any(map(_has_two_texts, messages)) and learn_format().holds_one_text:
        messages = [_with_one_text(message) if _has_two_texts(message) else message for message in messages]
    if any(len(_calls(message)) > 1 for message in messages) and learn_format().holds_one_call:
        messages = _one_call_a_turn(messages)
    return messages


def _calls(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return list(calls) if isinstance(calls, list | tuple) else []


def _has_two_texts(message: Message) -> bool:
    return bool(_calls(message) and message.get("content") and message.get("reasoning_content"))


def _with_one_text(message: Message) -> Message:
    reasoning = text_of(message["reasoning_content"]) + "\n\n" + text_of(message["content"])
    return message | {name: reasoning for name in REASONING if name in message} | {"content": ""}


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result. The message's texts stay with its first."""
    rewritten = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = _calls(message)
        if len(calls) < 2:
            rewritten.append(message)
            continue
        start = position
        while position < len(messages) and messages[position]["role"] in RESULT_ROLES:
            position += 1
        results = _in_order_of(calls, messages[start:position])
        for call, result in zip(calls, results, strict=True):
            rewritten += [message | {"tool_calls": [call]}, result]
            message = {"role": message["role"], "content": ""}
    return rewritten


def _in_order_of(calls: list[Any], results: list[Message]) -> list[Message]:
    """By their ids, or as they stand if no result has one."""
    call_ids = [str(call.get("id")) if isinstance(call, dict) else "" for call in calls]
    result_ids = [str(result["tool_call_id"]) for result in results if "tool_call_id" in result]
    if len(results) == len(calls):
        if not result_ids or result_ids == call_ids:
            return results
        if len(set(result_ids)) == len(calls) and set(result_ids) == set(call_ids):
            by_id = dict(zip(result_ids, results, strict=True))
            return [by_id[call_id] for call_id in call_ids]
    raise RequestError(
        f"this model's chat template shows one tool call a turn, and a message has {len(calls)} that do not match the "
        "results after it. Give each call one result, with its id as tool_call_id."
    )
