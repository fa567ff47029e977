"""A bank of experts in one form, however its module stores it."""

from dataclasses import dataclass

import torch

from twostroke.exporter.banks.activation import Activation


@dataclass(frozen=True)
class Bank:
    """The tensors are views of the module's parameters."""

    activation: Activation
    gate: torch.Tensor | None  # [experts, inner, width]
    up: torch.Tensor  # [experts, inner, width]
    down: torch.Tensor  # [experts, width, inner]
    gate_bias: torch.Tensor | None = None  # [experts, inner]
    up_bias: torch.Tensor | None = None  # [experts, inner]
    down_bias: torch.Tensor | None = None  # [experts, width]

    @property
    def experts(self) -> int:
        return len(self.down)

    @property
    def width(self) -> int:
        return self.down.shape[1]

    def weights(self) -> dict[str, torch.Tensor | None]:
        """In the order of the traced node's inputs."""
        return {name: value for name, value in vars(self).items() if name != "activation"}

    def run(self, expert: int, rows: torch.Tensor) -> torch.Tensor:
        """One expert's outputs, in fp32."""

        def product(given: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            sums = given @ matrix[expert].float().T
            return sums if bias is None else sums + bias[expert].float()

        gate = None if self.gate is None else product(rows, self.gate, self.gate_bias)
        return product(self.activation(gate, product(rows, self.up, self.up_bias)), self.down, self.down_bias)
