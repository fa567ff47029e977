"""LSTM, GRU and RNN as ONNX's own operators, which take any length. torch's trace unrolls the example's steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from twostroke.errors import UnsupportedModelError


@dataclass(frozen=True)
class Cell:
    op_type: str
    gates: tuple[int, ...]  # torch's index of each gate, in ONNX's order
    activation: str | None = None


LSTM = Cell("LSTM", (0, 3, 1, 2))
GRU = Cell("GRU", (1, 0, 2))
RNN_TANH = Cell("RNN", (0,), "Tanh")
RNN_RELU = Cell("RNN", (0,), "Relu")


def run_layers(
    cell: Cell,
    input: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """The output, then the last states. A state is [layers * directions, batch, width], and an LSTM has two."""
    states = [state] if isinstance(state, Tensor) else list(state)
    directions = 2 if bidirectional else 1
    per_direction = 4 if has_biases else 2
    if len(weights) != layers * directions * per_direction:
        raise UnsupportedModelError("its LSTM has a proj_size, which ONNX's lacks. Project its output with a Linear")
    by_direction = [weights[start : start + per_direction] for start in range(0, len(weights), per_direction)]

    steps = input.transpose(0, 1) if batch_first else input
    last_states = []
    for layer in range(layers):
        own = slice(layer * directions, (layer + 1) * directions)
        steps, *last = _run_layer(cell, steps, [each[own] for each in states], by_direction[own])
        last_states.append(last)
    output = steps.transpose(0, 1) if batch_first else steps
    return output, *(torch.cat(each) for each in zip(*last_states, strict=True))


def refuse_packing(*_: object) -> NoReturn:
    raise UnsupportedModelError(
        "it packs sequences for an LSTM, GRU or RNN (pack_padded_sequence), so its shapes depend on the lengths' "
        "values. Give the layer the padded batch, and gather each row's last step"
    )


def _run_layer(
    cell: Cell, steps: Tensor, states: list[Tensor], by_direction: list[Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    """From [length, batch, inputs] to [length, batch, directions * width], and the last states."""
    directions, batch, width = states[0].shape
    stacked = [torch.stack([_reordered(cell, each) for each in kind]) for kind in zip(*by_direction, strict=True)]
    input_weight, state_weight, *biases = stacked
    bias = torch.cat(biases, 1) if biases else None

    attributes: dict[str, Any] = {
        "hidden_size": int(width),
        "direction": "bidirectional" if len(by_direction) == 2 else "forward",
    }
    if cell.activation:
        attributes["activations"] = [cell.activation] * len(by_direction)
    if cell is GRU:
        attributes["linear_before_reset"] = 1
    output, *last = torch.onnx.ops.symbolic_multi_out(
        cell.op_type,
        [steps, input_weight, state_weight, bias, None, *states],
        attributes,
        dtypes=[steps.dtype] * (1 + len(states)),
        shapes=[(steps.shape[0], directions, batch, width), *(each.shape for each in states)],
    )
    return output.transpose(1, 2).flatten(2), *last


def _reordered(cell: Cell, weight: Tensor) -> Tensor:
    gates = weight.chunk(len(cell.gates))
    return torch.cat([gates[index] for index in cell.gates])
