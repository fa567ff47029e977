"""Copies what a caller gives as plain JSON values, within limits, so that nothing later meets a vast or endless one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from twostroke.errors import RequestError

DEEPEST = 120  # objects and lists inside each other. llguidance's parser stops at 128.
MOST_VALUES = 200_000


class Opaque:
    """Stands for a value that is not data, such as a date. It is refused only if something prints it."""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal

    def __repr__(self) -> str:
        raise RequestError(self._refusal)


def plain_data(value: object, noun: str) -> Any:
    """Dataclasses and pydantic models become dicts. `noun` names the value in errors."""
    count = 0

    def copied(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MOST_VALUES:
            raise RequestError(f"{noun} is too long: the limit is {MOST_VALUES:,} values.")
        if value is None or type(value) in (str, int, float, bool, Opaque):
            return value
        if depth >= DEEPEST:
            raise too_deep(noun)
        if isinstance(value, Mapping):
            return {copied(key, depth + 1): copied(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [copied(item, depth + 1) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return copied(_unwrapped(value, noun), depth)

    return copied(value, 0)


def without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def too_deep(noun: str) -> RequestError:
    return RequestError(f"{noun} is nested too deeply: the limit is a depth of {DEEPEST} objects and lists.")


def _unwrapped(value: Any, noun: str) -> object:
    """A subclass, such as an enum, would bring methods of its own into a template."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, np.bool_ | np.integer):
        return value.item()
    if isinstance(value, np.floating):
        return float(value)
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if callable(getattr(value, "model_dump", None)):
            return value.model_dump()
    return Opaque(f"{noun} holds a {type(value).__name__}. Give text, numbers, lists and dicts only.")
