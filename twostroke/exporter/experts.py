"""Makes each bank of experts one opaque node of the trace.

The node takes hidden [tokens, width], chosen [tokens, choices] and a `Bank`'s weights, and has its activation's fields
as attributes. It gives each chosen expert's output: [tokens, choices, width].
"""

from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from twostroke.exporter.banks import calls
from twostroke.exporter.banks.bank import Bank
from twostroke.exporter.banks.reading import read_bank
from twostroke.exporter.loading.kinds import readable_tokens

OPAQUE_EXPERTS = "Experts"
_TOKENS = 8


class _Node(torch.nn.Module):
    """Holds a bank's weights as parameters, so that the trace reads them as they are."""

    def __init__(self, bank: Bank) -> None:
        super().__init__()
        self._attributes = asdict(bank.activation)
        self._names = list(bank.weights())
        for name, view in bank.weights().items():
            self.register_parameter(name, None if view is None else torch.nn.Parameter(view, requires_grad=False))

    def outputs(self, hidden: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Not `forward`, so that the node counts as the bank's own module's."""
        return torch.onnx.ops.symbolic(
            f"twostroke::{OPAQUE_EXPERTS}",
            [hidden, chosen, *(getattr(self, name) for name in self._names)],
            self._attributes,
            dtype=hidden.dtype,
            shape=(*chosen.shape, hidden.shape[-1]),
            version=1,
        )


def swap_experts(model: PreTrainedModel) -> None:
    modules = {name: module for name, module in model.named_modules() if calls.is_bank(module)}
    choices = _count_choices(model, [module for module in modules.values() if not calls.is_routed(module)])
    for name, module in modules.items():
        needs_every_expert = choices.get(module) == calls.count_experts(module)
        bank = None if needs_every_expert else read_bank(name, module)
        if bank is None:
            continue
        if module in choices:
            module.forward = partial(_run_dense, module, bank.experts, choices[module])
        else:
            module.forward = partial(_run_routed, module)
        module.opaque = _Node(bank)


def _count_choices(model: PreTrainedModel, dense: list[torch.nn.Module]) -> dict[torch.nn.Module, int]:
    """For each dense bank, the most experts that any token gives a row other than 0."""
    choices = {module: calls.count_experts(module) for module in dense}

    def count(module: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        experts = calls.count_experts(module)
        if given and given[0].ndim == 2 and len(given[0]) == experts * _TOKENS:
            choices[module] = int(given[0].view(experts, _TOKENS, -1).any(-1).sum(0).max()) or experts

    hooks = [module.register_forward_pre_hook(count) for module in dense]
    if hooks:
        tokens = torch.randint(readable_tokens(model), (1, _TOKENS), generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            model(input_ids=tokens)
    for hook in hooks:
        hook.remove()
    return choices


def _run_routed(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    outputs = module.opaque.outputs(hidden_states.flatten(0, -2), top_k_index)
    return calls.finished(module, outputs, top_k_index, top_k_weights).to(hidden_states.dtype).view_as(hidden_states)


def _run_dense(module: Any, experts: int, choices: int, hidden_states: torch.Tensor) -> torch.Tensor:
    """An expert with no bias gives 0 for 0, so only each token's other rows are multiplied."""
    width = hidden_states.shape[-1]
    rows = hidden_states.view(experts, -1, width)
    sizes, ranked = rows.float().abs().sum(-1).T.topk(choices + 1)  # [tokens, choices + 1]
    chosen = ranked[:, :choices].T  # [choices, tokens]
    places = chosen.unsqueeze(-1).expand(-1, -1, width)
    outputs = module.opaque.outputs(rows.gather(0, places).reshape(-1, width), chosen.reshape(-1, 1))
    # A token that has more rows than any had at export gets NaN, which the runtime raises, and never a wrong answer.
    outputs = outputs.view(choices, -1, width).masked_fill(sizes[:, choices:] > 0, torch.nan)
    return torch.zeros_like(rows).scatter(0, places, outputs).view(-1, width)
