"""What one plugin does, apart from how TensorRT calls it."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from twostroke.errors import TwostrokeError
from twostroke.plugins.binding import DTYPES, Kernels

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    """One `enqueue`. Addresses are on the device."""

    dtype: int  # the kernels' code for the first input's type
    shapes: list[Shape]  # of the inputs
    inputs: list[int]
    outputs: list[int]
    workspace: int
    stream: int

    def carry_over(self, position: int, output: int, is_fp32: bool = False) -> None:
        """Makes an output that the kernels update in place hold that input. Bound to one address, it does already."""
        past = self.inputs[position]
        present = self.outputs[output]
        size = math.prod(self.shapes[position]) * (4 if is_fp32 or self.dtype == DTYPES["fp32"] else 2)
        if past == present or not size:
            return
        from cuda.bindings import driver

        warnings.warn(
            "the plugin's past and present are at two addresses, so each step copies the cache.", stacklevel=1
        )
        (status,) = driver.cuMemcpyDtoDAsync(present, past, size, self.stream)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise TwostrokeError(f"cuMemcpyDtoDAsync failed: {status.name}.")


class Operation(ABC):
    """A node of the twostroke domain. Its tensors have the type of its first input, unless it says otherwise."""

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

    def is_fp32_input(self, position: int) -> bool:
        return False

    def is_fp32_output(self, position: int) -> bool:
        return False

    @abstractmethod
    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        """From the inputs' shapes, whose sizes may be TensorRT's symbols."""

    @abstractmethod
    def workspace_bytes(self, kernels: Kernels, dtype: int, greatest: list[Shape]) -> int: ...

    @abstractmethod
    def enqueue(self, kernels: Kernels, launch: Launch) -> None: ...
