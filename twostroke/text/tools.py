"""Describes a Python function as a tool, from its type hints and its docstring, as transformers does."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

from twostroke.errors import RequestError, summary
from twostroke.text.schemas import Schema

_SCALARS: dict[Any, str] = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
_TYPES = _SCALARS | {list: "array", tuple: "array", dict: "object"}
_HEADING = re.compile(r"(Args|Returns|Raises):")
_ENTRY = re.compile(r"([ \t]*)(\w+)[ \t]*(?:\([^()]*\))?:(.*)")  # "  name (type): text"
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


def tool_schemas(tools: object) -> list[object] | None:
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise RequestError("tools is a list of JSON schemas or of functions.")
    return [describe(tool) if inspect.isfunction(tool) or inspect.ismethod(tool) else tool for tool in tools]


def completed(tool: Schema) -> Schema:
    """With an empty description and no parameters, where those are null or left out."""
    if isinstance(tool.get("function"), dict):
        return tool | {"function": completed(tool["function"])}
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {name: value for name, value in defaults.items() if tool.get(name) is None}


def describe(function: Callable[..., object]) -> Schema:
    try:
        return {"type": "function", "function": _describe(function)}
    except (TypeError, ValueError, NameError) as error:
        raise RequestError(
            f"the function {function.__name__} cannot be a tool: {summary(error)}. Mend it, or give its JSON schema."
        ) from error


def _describe(function: Callable[..., object]) -> Schema:
    docstring = inspect.getdoc(function)
    if not docstring:
        raise ValueError("it has no docstring")
    description, *rest = _HEADING.split(docstring)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    explained = _entries(sections.get("Args", ""))
    hints = typing.get_type_hints(function)

    properties = {}
    required = []
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if index == 0 and name in ("self", "cls") and name not in hints:
            continue
        if name not in hints:
            raise ValueError(f"{name} has no type hint")
        if name not in explained:
            raise ValueError(f"its docstring has no line for {name} under Args")
        properties[name] = _explained(_schema(hints[name]), explained[name])
        if parameter.default is parameter.empty:
            required.append(name)

    parameters: Schema = {"type": "object", "properties": properties}
    if required:
        parameters["required"] = required
    tool: Schema = {"name": function.__name__, "description": description.strip(), "parameters": parameters}
    if "return" in hints:
        with suppress(TypeError):  # the model never writes this value, so any type will do
            tool["return"] = _schema(hints["return"])
            if sections.get("Returns", "").startswith("\n"):
                tool["return"]["description"] = sections["Returns"].strip()
    return tool


def _entries(section: str) -> dict[str, str]:
    """An entry goes on until the next one that is not indented further."""
    lines: dict[str, list[str]] = {}
    current: list[str] = []
    indent = None
    for line in section.split("\n"):
        entry = _ENTRY.fullmatch(line)
        if entry and (indent is None or len(entry[1]) <= indent):
            indent = len(entry[1])
            current = [entry[3].strip()]
            lines[entry[2]] = current
        else:
            current.append(line.strip())
    return {name: " ".join(filter(None, parts)) for name, parts in lines.items()}


def _explained(schema: Schema, text: str) -> Schema:
    choices = _CHOICES.search(text)
    if choices:
        schema["enum"] = [each.strip() if isinstance(each, str) else each for each in json.loads(choices[1])]
        text = text[: choices.start()].strip()
    schema["description"] = text
    return schema


def _schema(hint: Any) -> Schema:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint is Any:
        return {}
    if isinstance(hint, type) and issubclass(hint, Enum):
        return _one_of([member.value for member in hint])
    if origin is typing.Literal:
        return _one_of(list(arguments))
    if origin in (typing.Union, types.UnionType):
        return _union(arguments)
    if origin is list and arguments:
        return {"type": "array", "items": _schema(arguments[0])}
    if origin is tuple and len(arguments) > 1 and ... not in arguments:
        return {"type": "array", "prefixItems": list(map(_schema, arguments))}
    if origin is dict and len(arguments) == 2:
        return {"type": "object", "additionalProperties": _schema(arguments[1])}
    if not arguments and (origin or hint) in _TYPES:
        return {"type": _TYPES[origin or hint]}
    raise TypeError(f"the type {hint} has no JSON form")


def _one_of(values: list[object]) -> Schema:
    if not values or any(type(value) not in _SCALARS for value in values):
        raise TypeError(f"the values {values} have no JSON form")
    kinds = list(dict.fromkeys(_SCALARS[type(value)] for value in values))
    return {"type": _one_or_all(kinds), "enum": values}


def _union(hints: tuple[Any, ...]) -> Schema:
    members = [_schema(hint) for hint in hints if hint is not type(None)]
    schema: Schema = {"anyOf": members}
    if len(members) == 1:
        schema = members[0]
    elif all(list(member) == ["type"] for member in members):
        schema = {"type": _one_or_all(sorted({member["type"] for member in members}))}
    if len(members) < len(hints):
        schema["nullable"] = True
    return schema


def _one_or_all(kinds: list[str]) -> str | list[str]:
    return kinds[0] if len(kinds) == 1 else kinds
