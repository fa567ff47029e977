"""Tiny mixtures with each form of expert. With two experts, every token chooses both, so no rounding flips a route."""

import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from tests.tiny import LENGTH, tiny_model


def clamped_with_biases(experts=6, inner=48):
    """gpt_oss's banks: transposed, interleaved and biased, with a limit that these small weights reach."""
    model = tiny_model("mixtral", num_local_experts=experts)
    config = GptOssConfig(hidden_size=128, intermediate_size=inner, num_local_experts=experts)
    config._experts_implementation = "eager"
    for layer in model.model.layers:
        bank = layer.mlp.experts = GptOssExperts(config)
        bank.limit = 1.5
        with torch.no_grad():
            bank.gate_up_proj.normal_(0, 1.3 * 128**-0.5)
            bank.down_proj.normal_(0, inner**-0.5)
            bank.gate_up_proj_bias.normal_(0, 0.5)
            bank.down_proj_bias.normal_(0, 0.5)
    return model


def squared_relu(experts=6, inner=48, **more):
    kinds = ["full_attention", "moe", "moe"]
    settings = {"layers_block_type": kinds, "num_hidden_layers": 3, "n_routed_experts": experts}
    return tiny_model("nemotron_h", moe_intermediate_size=inner, **settings, **more)


def latent(experts=6, inner=48):
    return squared_relu(experts, inner, moe_latent_size=64)


def geglu(experts=6, inner=48):
    settings = {"enable_moe_block": True, "num_experts": experts, "top_k_experts": 2}
    return tiny_model("gemma4_text", moe_intermediate_size=inner, **settings)


def dense(experts=6, inner=48):
    """Every expert is given a row for every token."""
    settings = {"no_rope_layers": [0, 0], "attn_temperature_tuning": False, "num_local_experts": experts}
    return tiny_model("llama4_text", intermediate_size=inner, attention_chunk_size=LENGTH, **settings)


FORMS = {form.__name__: form for form in (clamped_with_biases, squared_relu, latent, geglu, dense)}
