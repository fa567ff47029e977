"""What one plugin does, apart from how TensorRT calls it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from twostroke.plugins.binding import Kernels

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    """One `enqueue`. Addresses are on the device."""

    dtype: int  # the kernels' code for the type of every tensor that is not int32
    shapes: list[Shape]  # of the inputs
    inputs: list[int]
    outputs: list[int]
    workspace: int
    stream: int


class Operation(ABC):
    """A node of the twostroke domain. Its outputs have the type of its first input."""

    name: ClassVar[str]
    fields: ClassVar[dict[str, type[np.float32 | np.int32]]]  # the node's attributes

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    @property
    def output_count(self) -> int:
        return 1

    @abstractmethod
    def is_int32(self, position: int) -> bool:
        """Of that input."""

    @abstractmethod
    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """From the inputs' shapes, whose sizes may be TensorRT's symbols."""

    @abstractmethod
    def workspace_bytes(self, kernels: Kernels, dtype: int, greatest: list[Shape]) -> int: ...

    @abstractmethod
    def enqueue(self, kernels: Kernels, launch: Launch) -> None: ...
