"""Tiny random models of any transformers type, with weights large enough to show mask and position faults."""

import copy

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

VOCAB, WINDOW, LENGTH = 131, 12, 160

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    128: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size emb_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads num_kv_heads num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts zero_expert_num linear_num_key_heads "
    "n_groups mamba_n_groups",
    8: "mamba_n_heads mamba_num_heads mamba_dt_rank time_step_rank chunk_size mamba_chunk_size",
    32: "head_dim v_head_dim global_head_dim kv_channels mamba_d_head mamba_head_dim linear_value_head_dim",
    48: "intermediate_size ffn_dim n_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "dense_intermediate_size prefix_dense_intermediate_size moe_shared_expert_intermediate_size "
    "shared_experts_intermediate_size mlp_only_intermediate_size",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "rotary_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input "
    "linear_key_head_dim linear_head_dim mamba_d_state state_size ssm_state_size",
    1: "n_group num_expert_group topk_group first_k_dense_replace num_dense_layers",
    WINDOW: "sliding_window window_size",
    3 * WINDOW: "attention_chunk_size",
    LENGTH: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

_CONV_AND_ATTENTION = {"layer_types": ["conv", "full_attention"]}
_SHARED_BLOCKS = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}

# Settings without which the shrunken config of a type is not valid, or lacks something that real ones have.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 128},
    "blt_local_encoder": {"hidden_size_global": 128},
    "cohere2_moe": {"head_dim": 32, "num_experts": 6},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]},
            "full_attention": None,
        },
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"initializer_range": 1.0},  # it divides its scales by this
    "dots1": {"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, 4], "adapter_in_dim": 128, "adapter_out_dim": 128},
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32, "codebook_size": 16},
    "falcon_h1": {"mamba_d_ssm": 256},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {**_SHARED_KV, "intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": _CONV_AND_ATTENTION,
    "lfm2_moe": _CONV_AND_ATTENTION,
    "llama4_text": {"no_rope_layers": [1, 0], "floor_scale": 8},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {**_SHARED_BLOCKS, "attention_hidden_size": 256, "attention_head_dim": 64},
    "zamba2": {**_SHARED_BLOCKS, "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(config_class, **overrides):
    defaults = config_class()
    fields = {name for name in (*vars(defaults), *config_class.__dataclass_fields__) if not name.startswith("_")}
    settings = {}
    for name in fields:
        value = vars(defaults).get(name)
        if isinstance(value, PreTrainedConfig):
            settings[name] = tiny_config(type(value), **(overrides if name == "text_config" else {}))
        elif name in _SMALL and (type(value) is int or name in ("head_dim", "num_key_value_heads")):
            settings[name] = _SMALL[name]
        elif name in _TOKENS and value is not None:
            settings[name] = _TOKENS[name]
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in fields:  # latent attention derives these
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    if "text_config" not in settings:
        # Every kind of layer that the full model has, so that shrinking hides none.
        kinds = list(dict.fromkeys(getattr(defaults, "layer_types", None) or []))
        if "layer_types" in fields and len(kinds) > 1:
            settings |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    settings |= copy.deepcopy(_SETTINGS.get(config_class.model_type, {}))
    if "text_config" not in settings:
        settings |= overrides
    return config_class(**settings)


def tiny_model(model_type, seed=0, **overrides):
    return _built(AutoModelForCausalLM, model_type, seed, overrides)


def tiny_multimodal(model_type):
    """With its towers, as its checkpoints are saved."""
    return _built(AutoModelForImageTextToText, model_type, 0, {})


def _built(auto_class, model_type, seed, overrides):
    config = tiny_config(CONFIG_MAPPING[model_type], **overrides)
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    assert size < 100e6, f"{model_type} still has {size:,} parameters"
    torch.manual_seed(seed)
    return randomised(auto_class.from_config(config, dtype=torch.float32).eval())


@torch.no_grad()
def randomised(model):
    """transformers' own initial weights attend almost uniformly, and leave biases at 0 and norms at 1."""
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            inputs = parameter.shape[0] if name.split(".")[-2].startswith("c_") else parameter.shape[-1]  # Conv1D
            parameter.normal_(0, 1.3 * inputs**-0.5)
        elif parameter.is_floating_point():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model
