"""Tiny random encoders of any transformers type."""

import torch
import transformers
from transformers import CONFIG_MAPPING

from tests.tiny import LENGTH, VOCAB, WINDOW, randomised, tiny_config

# The relative attention of DeBERTa-v3's checkpoints.
DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "type_vocab_size": 0,
    "layer_norm_eps": 1e-7,
}

# Settings without which the shrunken config of a type is not valid, or lacks something that real ones have.
_SETTINGS = {
    "big_bird": {"block_size": 8, "num_random_blocks": 2},
    "deberta": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_biased_input": False},
    "deberta-v2": DEBERTA_V3 | {"position_buckets": 32},
    "distilbert": {"dim": 128, "hidden_dim": 48},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 1, "mask_token_id": 4, "position_embedding_type": "rotary"},
    "esmc": {"num_key_value_heads": 4},
    "funnel": {"block_sizes": [1, 1], "d_head": 32, "d_inner": 48, "architectures": ["FunnelModel"]},
    "longformer": {"attention_window": WINDOW},
    "luke": {"entity_vocab_size": 8},
    "modernbert": {"local_attention": WINDOW},
    "mpnet": {"pad_token_id": 1},
    "reformer": {"attn_layers": ["local", "local"], "max_position_embeddings": LENGTH},
}


def tiny_encoder(model_type, head="", **overrides):
    """`head` is like ForTokenClassification."""
    settings = {"is_decoder": False, "num_labels": 2 + ("Class" in head)} | _SETTINGS.get(model_type, {}) | overrides
    config = tiny_config(CONFIG_MAPPING[model_type], **settings)
    auto = getattr(transformers, f"AutoModel{head}")
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    assert size < 100e6, f"{model_type} still has {size:,} parameters"
    torch.manual_seed(0)
    return randomised(auto.from_config(config, dtype=torch.float32).eval())
