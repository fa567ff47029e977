"""Reads a request's body into its declared fields, and names the one at fault."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from twostroke.errors import way_out_for
from twostroke.server.errors import ApiError

T = TypeVar("T")
Prompt = str | list[int]
Natural = Annotated[int, Meta(ge=0, le=2**31)]
Count = Annotated[int, Meta(ge=1, le=2**31)]

_MOST_QUOTED = 200  # characters of what a client sent
# In msgspec's errors.
_FIELD = re.compile(r"(?:unknown|required) field `(.*?)`", re.DOTALL)
_CHOICE = re.compile(r"Invalid enum value '(.*)'")
_PART_TYPE = re.compile(r"(content|output)\[\d+\]\.type$")
_PATH = re.compile(r"`\$\.?([^`]*)`$")


class Fields(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Part of a body. A field that is not declared is refused."""


class ModelRequest(Fields, kw_only=True):
    model: str | None = None
    user: str | None = None


def parse(value: object, shape: type[T], where: str = "") -> T:
    """`where` is the value's path in the body."""
    try:
        return msgspec.convert(value, shape, str_keys=True)
    except msgspec.ValidationError as error:
        raise _refusal(str(error), where) from None


def _refusal(text: str, where: str) -> ApiError:
    path = _PATH.search(text)
    field = _FIELD.search(text)
    steps = [where, path[1] if path else "", field[1] if field else ""]
    param = ".".join(step for step in steps if step)[:_MOST_QUOTED]
    reason = text.partition(" - at ")[0][:_MOST_QUOTED]
    if reason.startswith("Object contains unknown field"):
        way_out = way_out_for(param.rpartition(".")[2]) or "Leave it out."
        return ApiError(f"the field {param} is not supported. {way_out}", param, code="unsupported_parameter")
    part_type = _CHOICE.match(reason) if _PART_TYPE.search(param) else None
    if part_type and way_out_for(part_type[1]):
        return ApiError(f"{param} is {part_type[1]}. {way_out_for(part_type[1])}", param)
    return ApiError(f"{param or 'the body'} is not valid: {reason}.", param or None)


def listed_prompts(given: str | list[Any], field: str) -> list[Prompt]:
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if len(kinds) != 1:
        raise ApiError(f"{field} is a text, a list of token ids, or a list of either, and is never empty.", field)
    return [given] if kinds == {int} else given
