"""How long a sequence a bundle can hold and still answer as torch does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

_FIELDS = ("max_position_embeddings", "max_target_positions", "max_seq_len")


@dataclass(frozen=True)
class Length:
    tokens: int
    reason: str | None = None  # why it is not what the model's config says

    def at_most(self, tokens: int, reason: str) -> "Length":
        return Length(tokens, reason) if tokens < self.tokens else self


def stated_length(model: PreTrainedModel) -> Length:
    config = model.config.get_text_config()
    values = [getattr(config, field, None) for field in _FIELDS]
    stated = [tokens for tokens in values if isinstance(tokens, int) and tokens > 0]
    length = Length(stated[0]) if stated else Length(2048, "its config states no length")
    for module, layer_type, kind in _length_dependent_ropes(model):
        parameters = module.config.rope_parameters[layer_type] if layer_type else module.config.rope_parameters
        start = parameters["original_max_position_embeddings"] if kind == "longrope" else module.original_max_seq_len
        reason = f"past it, {kind} RoPE changes the positions of tokens that are already cached"
        if start <= length.tokens:
            length = Length(start, reason)
    return length


def pin_rope(model: PreTrainedModel) -> None:
    """Keeps length-dependent RoPE at the frequencies that it has for every length up to `stated_length`."""
    for module, layer_type, _ in list(_length_dependent_ropes(model)):
        prefix = f"{layer_type}_" if layer_type else ""
        setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq").clone())
        module.rope_type = module.rope_type | {layer_type: "default"} if layer_type else "default"


def _length_dependent_ropes(model: PreTrainedModel) -> Iterator[tuple[Any, str | None, str]]:
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
        for layer_type, kind in by_layer_type.items():
            if isinstance(kind, str) and ("dynamic" in kind or kind == "longrope"):
                yield module, layer_type, kind
