"""What a backend promises for an encoder or a module: one graph, with no state."""

from collections.abc import Sequence
from typing import Protocol

from twostroke.bundle.reference import Tensors


class Graph(Protocol):
    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """The inputs have the manifest's dtypes, and are contiguous. Any thread may call it."""

    def close(self) -> None: ...
