"""Our side of transformers' experts interface: a whole bank of experts becomes one node."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from twostroke.errors import UnsupportedModelError

OPAQUE_EXPERTS = "Experts"


def is_bank(module: torch.nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def swap_experts(model: PreTrainedModel) -> None:
    for name, module in model.named_modules():
        if is_bank(module) and (feature := _unsupported(module)):
            raise UnsupportedModelError(f"the experts in {name} have {feature}")
    ExpertsInterface.register("twostroke", _opaque_experts)
    model.set_experts_implementation("twostroke")


def _unsupported(experts: Any) -> str | None:
    if experts.has_bias or experts.has_post_expert_norm or experts.is_transposed:
        return "biases, norms of their own or transposed weights"
    # Wide enough to meet any clamp.
    gate, up = 30 * torch.randn(2, 8, experts.down_proj.shape[-1], generator=torch.Generator().manual_seed(0))
    swiglu = torch.nn.functional.silu(gate) * up
    if not experts.has_gate or not torch.allclose(experts._apply_gate(torch.cat([gate, up], -1)), swiglu, atol=1e-5):
        return "an activation other than SwiGLU"
    return None


def _opaque_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    chosen = torch.onnx.ops.symbolic(
        f"twostroke::{OPAQUE_EXPERTS}",
        [hidden_states, top_k_index, experts.gate_up_proj, experts.down_proj],
        dtype=hidden_states.dtype,
        shape=(*top_k_index.shape, hidden_states.shape[-1]),  # [tokens, k, hidden]: each chosen expert's output
        version=1,
    )
    return (chosen.float() * top_k_weights.float().unsqueeze(-1)).sum(1).to(hidden_states.dtype)
