"""What a backend promises for an encoder or a module: one graph, with no state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from twostroke.bundle.reference import Tensors

if TYPE_CHECKING:
    from twostroke.cpu_kernels.workers import Workers


class Graph(Protocol):
    @property
    def workers(self) -> "Workers | None":
        """If it is faster with a batch on each thread."""

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """The inputs have the manifest's dtypes, and are contiguous. Any thread may call it."""

    def close(self) -> None: ...
