"""How many replicas there are, and how many cores each one takes."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from twostroke.errors import TwostrokeError, brief


class Replicas(NamedTuple):
    least: int
    most: int

    @classmethod
    def parse(cls, given: int | str) -> Self:
        found = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", str(given))
        if found:
            replicas = cls(int(found[1]), int(found[2] or found[1]))
            if 1 <= replicas.least <= replicas.most:
                return replicas
        raise TwostrokeError(f"replicas is a number from 1, or a rising range such as 1-4, not {brief(given)}.")


def share_of_cores(nodes: Sequence[Mapping[str, float]], replicas: int, on_gpu: bool) -> int:
    """The most cores that each replica can have. `nodes` holds Ray's resources; a replica cannot span two."""
    if on_gpu:
        shares = [int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU")]
        return max(min(shares, default=1), 1)
    cores = [int(node.get("CPU", 0)) for node in nodes]
    for share in range(max(cores, default=1), 1, -1):
        if sum(count // share for count in cores) >= replicas:
            return share
    return 1
