"""Reads the prompts that the command line is given."""

from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from twostroke.errors import RequestError, brief, summary
from twostroke.text.chat import Conversation
from twostroke.text_file import read_text

FilePrompt: TypeAlias = str | list[int] | Conversation


class _ChatLine(msgspec.Struct, forbid_unknown_fields=True):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None


def read_prompt(text: str, as_ids: bool) -> FilePrompt:
    if not as_ids:
        return text
    try:
        return [int(word) for word in text.strip(" []").replace(",", " ").split()]
    except ValueError:
        raise RequestError(f"with --token-ids a prompt is a list of integers, not {brief(text)}.") from None


def read_prompts(file: Path, as_ids: bool) -> list[FilePrompt]:
    is_json = file.suffix.lower() in (".jsonl", ".ndjson")
    prompts = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip():
            prompts.append(_from_json(line, f"line {number} of {file}") if is_json else read_prompt(line, as_ids))
    if not prompts:
        raise RequestError(f"{file} is empty. Give it one prompt a line.")
    return prompts


def _from_json(line: str, place: str) -> FilePrompt:
    try:
        prompt: str | list[int] | _ChatLine = msgspec.json.decode(line, type=str | list[int] | _ChatLine)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(
            f'{place} is not a JSON string, a list of token ids or {{"messages": [...]}}: {summary(error)}.'
        ) from None
    if isinstance(prompt, _ChatLine):
        arguments = {"tools": prompt.tools, "tool_choice": prompt.tool_choice}
        return Conversation(prompt.messages, {name: value for name, value in arguments.items() if value is not None})
    return prompt
