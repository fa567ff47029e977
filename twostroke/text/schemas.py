"""Takes JSON schemas apart."""

import re
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable", "$comment", "$schema"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_TYPES = ("string", "null", "boolean", "number", "array", "object")
_INDEX = re.compile(r"\+?0*([0-9]{1,9})")  # in each spelling that llguidance follows


def constraints(schema: object) -> Schema:
    """The keywords that limit a value."""
    if not isinstance(schema, dict):
        return {"enum": []} if schema is False else {}
    return {name: value for name, value in schema.items() if name not in _ANNOTATIONS and name not in DEFINITIONS}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Schemas of one `type` each, such that a value fits this schema if it fits one of them."""
    found = []
    followed = set()
    waiting = [schema]
    for each in waiting:  # it grows
        own = constraints(each)
        target = referred_to(own.get("$ref"), root)
        if list(own) == ["$ref"] and target is not None:
            if own["$ref"] not in followed:
                followed.add(own["$ref"])
                waiting.append(target)
        elif list(own) == ["anyOf"] and isinstance(own["anyOf"], list):
            waiting += own["anyOf"]
        else:
            found += by_type(own)
    return found


def lists_its_keys(schema: Schema) -> bool:
    """Whether `properties` has each key that is required."""
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list | tuple):
        return False
    return all(isinstance(key, str) and key in properties for key in required)


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def is_of_type(value: object, kind: object) -> bool:
    if type_of(value) in ("integer", "number"):
        return kind == "number" or (kind == "integer" and isinstance(value, int | float) and value % 1 == 0)
    return kind == type_of(value)


def by_type(schema: Schema) -> list[Schema]:
    kinds = schema.get("type", _ALL_TYPES)
    kinds = kinds if isinstance(kinds, list | tuple) else [kinds]
    if "const" in schema and "enum" not in schema:
        schema = dict(schema)
        schema["enum"] = [schema.pop("const")]
    if "enum" not in schema:
        return [schema | {"type": kind} for kind in kinds]
    listed = schema["enum"] if isinstance(schema["enum"], list | tuple) else []
    found = []
    for kind in kinds:
        values = [value for value in listed if is_of_type(value, kind)]
        if values:
            found.append(schema | {"type": kind, "enum": values})
    return found


def is_pointer(reference: str) -> bool:
    """Whether a `$ref` is a path from the root, and not an anchor or another document."""
    return reference == "#" or reference.startswith("#/")


def referred_to(reference: object, root: object) -> object:
    """What a `$ref` points to inside the root, or None."""
    if not isinstance(reference, str) or not is_pointer(reference):
        return None
    target = root
    for step in unquote(reference).split("/")[1:]:
        index = _INDEX.fullmatch(step)
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list | tuple) and index and int(index[1]) < len(target):
            target = target[int(index[1])]
        else:
            return None
    return target
