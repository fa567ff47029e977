"""Tiny random models of any transformers type, with weights large enough to show mask and position faults."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

VOCAB, WINDOW, LENGTH = 131, 12, 160

_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    128: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size emb_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads num_kv_heads num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_experts_per_tok moe_topk moe_k top_k_experts",
    32: "head_dim v_head_dim global_head_dim kv_channels",
    48: "intermediate_size ffn_dim n_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "dense_intermediate_size prefix_dense_intermediate_size",
    6: "num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "rotary_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input",
    1: "n_group topk_group first_k_dense_replace",
    WINDOW: "sliding_window window_size",
    3 * WINDOW: "attention_chunk_size",
    LENGTH: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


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
        settings |= overrides
    return config_class(**settings)


def tiny_model(model_type, seed=0, **overrides):
    config = tiny_config(CONFIG_MAPPING[model_type], **overrides)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 100e6, f"{model_type} still has {size:,} parameters"
    torch.manual_seed(seed)
    return randomised(AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval())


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
