"""What two texts, or two lists of tokens, have in common at their start."""

from collections.abc import Sequence


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
