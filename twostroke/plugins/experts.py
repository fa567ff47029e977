"""The plugin for a bank of experts. cpp/experts.h is its twin."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from twostroke.plugins.binding import ACTIVATIONS, Experts, Kernels
from twostroke.plugins.operation import Launch, Operation, Shape

# Inputs. The scales are placeholders unless `bits` is set, and the biases unless `biased` is.
HIDDEN, CHOSEN, GATE_UP, DOWN, GATE_UP_SCALES, DOWN_SCALES, GATE_UP_BIAS, DOWN_BIAS = range(8)


class ExpertsOperation(Operation):
    name = "TwostrokeExperts"
    fields: ClassVar = {
        "bits": np.int32,
        "block": np.int32,
        "biased": np.int32,
        "activation": np.int32,
        "alpha": np.float32,
        "beta": np.float32,
        "limit": np.float32,
    }

    def is_int32(self, position: int) -> bool:
        holds_levels = position in (GATE_UP, DOWN) and self.settings["bits"] != 0
        return position == CHOSEN or holds_levels

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        tokens, width = shapes[HIDDEN]
        return [(tokens, shapes[CHOSEN][1], width)]

    def workspace_bytes(self, kernels: Kernels, dtype: int, greatest: list[Shape]) -> int:
        tokens, choices = greatest[CHOSEN]
        return kernels.experts_workspace(tokens, choices, self._inner(greatest[GATE_UP]), dtype)

    def enqueue(self, kernels: Kernels, launch: Launch) -> None:
        call = Experts(
            hidden=launch.inputs[HIDDEN],
            chosen=launch.inputs[CHOSEN],
            gate_up=launch.inputs[GATE_UP],
            down=launch.inputs[DOWN],
            gate_up_scales=launch.inputs[GATE_UP_SCALES],
            down_scales=launch.inputs[DOWN_SCALES],
            output=launch.outputs[0],
            workspace=launch.workspace,
            dtype=launch.dtype,
            choices=launch.shapes[CHOSEN][1],
            experts=launch.shapes[GATE_UP][0],
            inner=self._inner(launch.shapes[GATE_UP]),
            **{name: self.settings[name] for name in ("bits", "block", "activation", "alpha", "beta", "limit")},
        )
        call.tokens, call.width = launch.shapes[HIDDEN]
        if self.settings["biased"]:
            call.gate_up_bias = launch.inputs[GATE_UP_BIAS]
            call.down_bias = launch.inputs[DOWN_BIAS]
        kernels.launch(call, launch.stream)

    def _inner(self, gate_up: Shape) -> int:
        return gate_up[1] if self.settings["activation"] == ACTIVATIONS["relu2"] else gate_up[1] // 2
