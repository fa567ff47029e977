"""The plugins of the recurrent layers. cpp/recurrent.h is their twin."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from twostroke.plugins.binding import CausalConv, GatedDelta, Kernels
from twostroke.plugins.operation import Launch, Operation, Shape

TABLES = ("query_offsets", "cached_lengths", "read_slots", "write_slots")


class RecurrentOperation(Operation):
    """It gives an output, and its pool of states with the written slots replaced."""

    inputs: ClassVar[tuple[str, ...]]  # as the kernels' call names them
    like_output: ClassVar[str]  # the input that has the output's shape

    @property
    def output_count(self) -> int:
        return 2

    def is_int32(self, position: int) -> bool:
        return self.inputs[position] in TABLES

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        return [shapes[self.inputs.index(name)] for name in (self.like_output, "state")]

    def workspace_bytes(self, kernels: Kernels, dtype: int, greatest: list[Shape]) -> int:
        return 0

    def _shape(self, launch: Launch, name: str) -> Shape:
        return launch.shapes[self.inputs.index(name)]

    def _common_arguments(self, launch: Launch) -> dict[str, Any]:
        state = self.inputs.index("state")
        launch.carry_over(state, output=1, is_fp32=self.is_fp32_input(state))
        return {
            **dict(zip(self.inputs, launch.inputs, strict=True)),
            **self.settings,
            "output": launch.outputs[0],
            "state": launch.outputs[1],
            "dtype": launch.dtype,
            "sequences": self._shape(launch, "cached_lengths")[0],
        }


class CausalConvOperation(RecurrentOperation):
    name = "TwostrokeCausalConv"
    fields: ClassVar = {"silu": np.int32, "dilation": np.int32}
    inputs = ("input", "weight", "bias", "state", *TABLES)
    like_output = "input"

    def enqueue(self, kernels: Kernels, launch: Launch) -> None:
        call = CausalConv(**self._common_arguments(launch))
        call.tokens, call.channels = self._shape(launch, "input")
        call.width = self._shape(launch, "weight")[1]
        kernels.launch(call, launch.stream)


class GatedDeltaOperation(RecurrentOperation):
    name = "TwostrokeGatedDelta"
    fields: ClassVar = {"scale": np.float32, "normalize": np.int32, "delta": np.int32}
    inputs = ("query", "key", "value", "decay", "beta", "state", *TABLES)
    like_output = "value"

    def is_fp32_input(self, position: int) -> bool:
        return self.inputs[position] in ("decay", "beta", "state")

    def is_fp32_output(self, position: int) -> bool:
        return position == 1

    def enqueue(self, kernels: Kernels, launch: Launch) -> None:
        call = GatedDelta(**self._common_arguments(launch))
        call.tokens, call.key_heads, call.key_size = self._shape(launch, "key")
        _, call.heads, call.value_size = self._shape(launch, "value")
        call.decay_size = self._shape(launch, "decay")[2]
        kernels.launch(call, launch.stream)
