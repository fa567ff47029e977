"""Bounds how deep a JSON schema goes through its references. llguidance follows them by recursion, with no limit."""

from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from twostroke.errors import RequestError

DEEPEST = 600  # objects and lists. llguidance overflows a stack of 8 MB at about 2,000.
_DEFINITIONS = ("$defs", "definitions")


def check_depth(schema: object) -> None:
    """The schema is plain data, of a depth that Python can walk."""
    if _depth(schema) > DEEPEST:
        raise RequestError(
            f"json_schema is nested too deeply through its $refs: the limit is a depth of {DEEPEST} objects and lists."
        )


def _depth(schema: object) -> int:
    """At least that of any chain that follows no reference twice."""
    height, references, ids = _survey(schema, with_definitions=True)
    if ids > int(isinstance(schema, dict) and "$id" in schema) or not all(map(_is_pointer, references)):
        return height * (len(references) + 1)  # any of them might lead anywhere

    heights: dict[str, int] = {}
    waiting_for: dict[str, set[str]] = {}
    referrers = defaultdict(list)
    for reference in {"#", *references}:
        heights[reference], waiting_for[reference], _ = _survey(_target(schema, reference), reference != "#")
        for target in waiting_for[reference]:
            referrers[target].append(reference)
    depths = dict(heights)
    settled = [reference for reference, targets in waiting_for.items() if not targets]
    for target in settled:  # it grows
        for reference in referrers[target]:
            depths[reference] = max(depths[reference], heights[reference] + depths[target])
            waiting_for[reference].remove(target)
            if not waiting_for[reference]:
                settled.append(reference)
    # What is left leads to a cycle, and one chain might pass through all of it.
    recursive = sum(heights[reference] for reference, targets in waiting_for.items() if targets)
    return recursive + max(depths.values())


def _survey(value: object, with_definitions: bool) -> tuple[int, set[str], int]:
    """Its height, the references in it, and how many $ids it has."""
    references = set()
    height = ids = 0
    level: list[Any] = [value]
    while level := [each for each in level if isinstance(each, dict | list | tuple)]:
        below: list[Any] = []
        for each in level:
            if not isinstance(each, dict):
                below += each
                continue
            if isinstance(each.get("$ref"), str):
                references.add(each["$ref"])
            ids += isinstance(each.get("$id"), str)
            below += [item for name, item in each.items() if with_definitions or height or name not in _DEFINITIONS]
        height += 1
        level = below
    return height, references, ids


def _is_pointer(reference: str) -> bool:
    return reference == "#" or reference.startswith("#/")


def _target(schema: Any, pointer: str) -> object:
    """None if there is no such place, which llguidance then says."""
    try:
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            schema = schema[name] if isinstance(schema, dict) else schema[int(name)]
    except (LookupError, ValueError, TypeError):
        return None
    return schema
