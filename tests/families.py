"""The families that every release is tested on, each with the settings that make its particular features matter."""

from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests.tiny import WINDOW, tiny_model

_SCALED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 40}
_BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"]}

CHAT_TEMPLATE = """{{ bos_token }}
{%- if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
    {% if message.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}
{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""

FAMILIES = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "llama": ("llama", {"vocab_size": 320, "head_dim": 64}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}}),
    "llama-llama3": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}},
    ),
    "llama-yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", **_SCALED}, "tie_word_embeddings": True}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 8}),
    "gemma3_text": ("gemma3_text", {**_BOTH_KINDS, "query_pre_attn_scalar": 8}),
    "phi3": ("phi3", {"sliding_window": WINDOW}),
    "gpt_neox": ("gpt_neox", {}),
    "opt": ("opt", {}),
    "gptj": ("gptj", {}),
    "falcon": ("falcon", {}),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_5_text": ("qwen3_5_text", {}),
    "lfm2": ("lfm2", {}),
    "mamba2": ("mamba2", {}),
    "jamba": ("jamba", {}),
}
QUICK_FAMILIES = ("gpt2", "llama", "mistral", "qwen3", "gemma2", "mixtral", "qwen3_5_text", "mamba2")  # in `make test`
EVERY_FAMILY = [pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.full) for name in FAMILIES]


@cache
def family(name):
    model_type, settings = FAMILIES[name]
    return tiny_model(model_type, **settings)


@cache
def tiny_tokenizer():
    """Byte-level, so that CJK and emoji take several tokens each. It fits the "llama" family."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    text = "the quick brown fox jumps over the lazy dog, and then the other animals watch them running in the evening"
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **named)
