"""The two ways in which a model calls a bank of experts.

A routed bank takes the tokens, their chosen experts, and those experts' weights in the sum. A dense bank takes
[experts * tokens, width] rows and multiplies them all, though a router may have set most of them to 0.
"""

import inspect
from typing import Any

import torch


def is_declared(module: torch.nn.Module) -> bool:
    """Whether it goes through transformers' ExpertsInterface, which names its parameters."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def is_routed(module: torch.nn.Module) -> bool:
    if is_declared(module):
        return True
    return hasattr(module, "num_experts") and _arguments(module) == ["hidden_states", "top_k_index", "top_k_weights"]


def is_dense(module: torch.nn.Module) -> bool:
    return hasattr(module, "num_experts") and len(_arguments(module)) == 1 and _holds_only_stacked_matrices(module)


def is_bank(module: torch.nn.Module) -> bool:
    return is_routed(module) or is_dense(module)


def count_experts(bank: Any) -> int:
    return len(bank.down_proj) if is_declared(bank) else int(bank.num_experts)


def routed_rows(bank: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """From a call's arguments: [rows, width], and the [rows, choices] experts that each goes to."""
    rows = given[0].flatten(0, -2)
    if is_routed(bank):
        return rows, given[1]
    by_expert = rows.unflatten(0, (count_experts(bank), -1))
    is_used = by_expert.any(-1)
    return by_expert[is_used], is_used.nonzero()[:, :1]


def finished(bank: Any, outputs: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """From the [tokens, choices, width] outputs of the chosen experts to a routed bank's [tokens, width]."""
    if getattr(bank, "has_post_expert_norm", False):
        outputs = bank._apply_post_expert_norm(outputs.flatten(0, 1), chosen.flatten()).view(outputs.shape)
    return (outputs.float() * weights.float().unsqueeze(-1)).sum(1)


def _arguments(module: torch.nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def _holds_only_stacked_matrices(module: Any) -> bool:
    shapes = [parameter.shape for parameter in module.parameters()]
    return len(shapes) > 1 and all(len(shape) == 3 and shape[0] == module.num_experts for shape in shapes)
