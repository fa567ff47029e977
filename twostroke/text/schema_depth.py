"""Bounds how deep a JSON schema goes through its references. llguidance follows them by recursion, with no limit."""

from collections import defaultdict
from typing import Any

from twostroke.errors import RequestError
from twostroke.text.schemas import DEFINITIONS, is_pointer, referred_to

DEEPEST = 600  # objects and lists. llguidance overflows a stack of 8 MB at about 2,000.


def check_depth(schema: object) -> None:
    """The schema is plain data, of a depth that Python can walk."""
    if _depth(schema) > DEEPEST:
        raise RequestError(
            f"json_schema is nested too deeply through its $refs: the limit is a depth of {DEEPEST} objects and lists."
        )


def _depth(schema: object) -> int:
    """At least that of any chain that follows no reference twice."""
    height, references, ids = _survey(schema, with_definitions=True)
    root_ids = 1 if isinstance(schema, dict) and "$id" in schema else 0
    if ids > root_ids or not all(map(is_pointer, references)):
        return height * (len(references) + 1)  # any of them might lead anywhere

    heights: dict[str, int] = {}
    waiting_for: dict[str, set[str]] = {}
    referrers = defaultdict(list)
    for reference in {"#", *references}:
        height, targets, _ = _survey(referred_to(reference, schema), with_definitions=reference != "#")
        heights[reference] = height
        waiting_for[reference] = targets
        for target in targets:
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
    height = 0
    ids = 0
    level = _containers([value])
    while level:
        below: list[Any] = []
        for each in level:
            if not isinstance(each, dict):
                below += each
                continue
            if isinstance(each.get("$ref"), str):
                references.add(each["$ref"])
            if isinstance(each.get("$id"), str):
                ids += 1
            skipped = DEFINITIONS if height == 0 and not with_definitions else ()
            below += [item for name, item in each.items() if name not in skipped]
        height += 1
        level = _containers(below)
    return height, references, ids


def _containers(values: list[object]) -> list[Any]:
    return [value for value in values if isinstance(value, dict | list | tuple)]
