"""fairseq's decoder-only transformer as a transformers model, so that export treats it like any other."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Layer = Callable[[torch.Tensor], torch.Tensor]
FIRST_POSITION = 2  # the one after the padding token's id


class FairseqConfig(PreTrainedConfig):
    model_type = "fairseq"

    vocab_size: int = 0
    hidden_size: int = 0
    intermediate_size: int = 0
    num_hidden_layers: int = 0
    num_attention_heads: int = 0
    max_position_embeddings: int = 0
    hidden_act: str = "relu"
    positions: str = "sinusoidal"  # or "learned", or "none"
    scale_embedding: bool = True
    embedding_norm: bool = False
    norm_first: bool = True
    final_norm: bool = True


class FairseqForCausalLM(PreTrainedModel, GenerationMixin):
    """Its tensors have the names that they have under `decoder.` in a checkpoint."""

    config: FairseqConfig
    _supports_attention_backend = True

    def __init__(self, config: FairseqConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        learned = config.positions == "learned"
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_positions = nn.Embedding(config.max_position_embeddings + FIRST_POSITION, width) if learned else None
        self.layernorm_embedding = nn.LayerNorm(width) if config.embedding_norm else nn.Identity()
        self.layers = nn.ModuleList(_Block(config) for _ in range(config.num_hidden_layers))
        self.layer_norm = nn.LayerNorm(width) if config.final_norm else nn.Identity()
        self.output_projection = nn.Linear(width, config.vocab_size, bias=False)
        steps = torch.arange(width // 2, dtype=torch.float32, device="cpu")
        self.frequencies = nn.Buffer(torch.exp(steps * -(math.log(10000) / (width // 2 - 1))), persistent=False)

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        logits_to_keep: torch.Tensor | None = None,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        config = self.config
        positions = torch.arange(input_ids.shape[1])[None] if position_ids is None else position_ids
        hidden = self.embed_tokens(input_ids) * (math.sqrt(config.hidden_size) if config.scale_embedding else 1)
        if self.embed_positions is not None:
            hidden = hidden + self.embed_positions(positions + FIRST_POSITION)
        elif config.positions == "sinusoidal":
            angles = (positions + FIRST_POSITION).float()[..., None] * self.frequencies
            waves = nn.functional.pad(torch.cat([angles.sin(), angles.cos()], -1), (0, config.hidden_size % 2))
            hidden = hidden + waves.to(hidden.dtype)
        hidden = self.layernorm_embedding(hidden)
        mask = create_causal_mask(config, hidden, attention_mask, None)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        hidden = self.layer_norm(hidden if logits_to_keep is None else hidden[:, logits_to_keep])
        return CausalLMOutputWithPast(logits=self.output_projection(hidden))


class _Block(nn.Module):
    def __init__(self, config: FairseqConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.self_attn = _Attention(config)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.activation = ACT2FN[config.hidden_act]
        self.norm_first = config.norm_first

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        hidden = self._residual(hidden, self.self_attn_layer_norm, lambda x: self.self_attn(x, mask))
        return self._residual(hidden, self.final_layer_norm, lambda x: self.fc2(self.activation(self.fc1(x))))

    def _residual(self, hidden: torch.Tensor, norm: Layer, part: Layer) -> torch.Tensor:
        return hidden + part(norm(hidden)) if self.norm_first else norm(hidden + part(hidden))


class _Attention(nn.Module):
    def __init__(self, config: FairseqConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        shape = (*hidden.shape[:2], self.config.num_attention_heads, -1)
        heads = [each(hidden).view(shape).transpose(1, 2) for each in (self.q_proj, self.k_proj, self.v_proj)]
        attention_interface = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, _eager)
        output: torch.Tensor = self.out_proj(attention_interface(self, *heads, mask)[0].reshape(hidden.shape))
        return output


def _eager(_: nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> tuple[Any, None]:
    scores = q @ k.transpose(2, 3) * q.shape[-1] ** -0.5 + mask
    return (scores.float().softmax(-1).to(v.dtype) @ v).transpose(1, 2), None
