"""From a folder with checkpoint_best.pt and dict.txt to a model and a tokenizer."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import GenerationConfig

from twostroke.errors import TwostrokeError, UnsupportedModelError
from twostroke.exporter.fairseq.checkpoint import read_checkpoint
from twostroke.exporter.fairseq.modeling import FIRST_POSITION, FairseqConfig, FairseqForCausalLM
from twostroke.text_file import read_text

CHECKPOINT = "checkpoint_best.pt"
DICTIONARY = "dict.txt"
SPECIAL = BOS, PAD, EOS, UNK = "<s>", "<pad>", "</s>", "<unk>"

_ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "tanh", "linear")},
    **dict.fromkeys(("gelu_accurate", "gelu_fast"), "gelu_pytorch_tanh"),
    "relu_squared": "relu2",
    "swish": "silu",
}
_REFUSED = (
    *("adaptive_input", "adaptive_softmax_cutoff", "character_embeddings", "cross_self_attention", "base_layers"),
    *("scale_attn", "scale_fc", "scale_heads", "scale_resids", "decoder_xformers_att_config", "alibi", "moe_freq"),
    *("self_target", "past_target", "decoder_layers_to_keep"),
)


def holds_a_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT).is_file() and not (folder / "config.json").exists()


def read_model(folder: Path) -> FairseqForCausalLM:
    stored, settings = read_checkpoint(folder / CHECKPOINT)
    if any(name.startswith("encoder.") for name in stored):
        raise UnsupportedModelError("this fairseq checkpoint has an encoder. Only language models can be exported.")
    for feature in _REFUSED:
        if settings.get(feature):
            raise UnsupportedModelError(f"this fairseq checkpoint uses {feature}, which is not supported.")
    tensors = _renamed(stored)
    try:
        config = _config(settings, tensors)
    except KeyError as error:
        raise UnsupportedModelError(
            f"this is not a fairseq transformer_lm that is supported: it lacks {error}."
        ) from None

    with torch.device("meta"):
        model = FairseqForCausalLM(config)
    tied = settings.get("share_decoder_input_output_embed")
    if tied:
        tensors["output_projection.weight"] = tensors["embed_tokens.weight"]
    expected = {name: tensor.shape for name, tensor in model.state_dict().items()}
    found = {name: tensor.shape for name, tensor in tensors.items()}
    odd = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    if odd:
        raise UnsupportedModelError(f"this fairseq checkpoint's tensors do not fit a plain transformer_lm: {odd[0]}.")
    model.load_state_dict(tensors, assign=True)
    if tied:
        model.output_projection.weight = model.embed_tokens.weight

    start = BOS if settings.get("add_bos_token") else EOS
    ids = {"bos_token_id": SPECIAL.index(start), "eos_token_id": SPECIAL.index(EOS)}
    model.generation_config = GenerationConfig(**ids, suppress_tokens=[SPECIAL.index(PAD)])
    return model


def _renamed(stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in stored.items():
        name = name.removeprefix("decoder.").replace("embed_out", "output_projection.weight")
        name = name.replace("layer_norms.0", "self_attn_layer_norm").replace("layer_norms.1", "final_layer_norm")
        if "in_proj_" in name:  # older files stack the three
            tensors |= {
                name.replace("in_proj_", f"{x}_proj."): part for x, part in zip("qkv", tensor.chunk(3), strict=True)
            }
        elif not name.endswith(("version", "_float_tensor")):
            tensors[name] = tensor
    return tensors


def _config(settings: dict[str, Any], tensors: dict[str, torch.Tensor]) -> FairseqConfig:
    activation = str(settings.get("activation_fn", "relu"))
    if activation not in _ACTIVATIONS:
        raise UnsupportedModelError(
            f"this fairseq checkpoint uses the activation {activation}, which is not supported."
        )
    projections = [name for name in tensors if name.startswith("project_")]
    if projections:
        raise UnsupportedModelError(
            f"this fairseq checkpoint uses {projections[0].split('.')[0]}, which is not supported."
        )
    positions = "sinusoidal"
    length = settings.get("max_target_positions") or settings.get("tokens_per_sample", 1024)
    if settings.get("no_token_positional_embeddings"):
        positions = "none"
    elif settings.get("decoder_learned_pos"):
        positions = "learned"
        length = len(tensors["embed_positions.weight"]) - FIRST_POSITION
    # Releases that ignored this flag, and always put the norm first, left it false in files with a final norm.
    norm_first = bool(settings.get("decoder_normalize_before", True) or "layer_norm.weight" in tensors)
    config = FairseqConfig(
        vocab_size=len(tensors["embed_tokens.weight"]),
        hidden_size=tensors["embed_tokens.weight"].shape[1],
        intermediate_size=len(tensors["layers.0.fc1.weight"]),
        num_hidden_layers=settings["decoder_layers"],
        num_attention_heads=settings["decoder_attention_heads"],
        max_position_embeddings=length,
        hidden_act=_ACTIVATIONS[activation],
        positions=positions,
        scale_embedding=not settings.get("no_scale_embedding"),
        embedding_norm=bool(settings.get("layernorm_embedding")),
        norm_first=norm_first,
        final_norm=norm_first and not settings.get("no_decoder_final_norm", "layer_norm.weight" not in tensors),
    )
    config._attn_implementation = "eager"
    return config


def read_tokenizer(folder: Path, model: FairseqForCausalLM) -> Tokenizer:
    file = folder / DICTIONARY
    vocab_size = model.config.vocab_size
    start = SPECIAL[model.generation_config.bos_token_id or 0]
    lines = read_text(file).split("\n")
    words = list(SPECIAL)
    for number, line in enumerate(lines, 1):
        entry = line.rstrip().removesuffix(" #fairseq:overwrite")
        if entry:
            word, _, count = entry.rpartition(" ")
            if not word or word != word.strip(" \t") or not count.isdecimal():
                raise TwostrokeError(f"line {number} of {file} is not a token, a space and a count: {line!r:.60}.")
            words.append(word)
    if len(words) != vocab_size:
        raise TwostrokeError(f"{file} makes {len(words):,} tokens, and the checkpoint has {vocab_size:,}. Use its own.")
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=UNK))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([BOS, PAD, EOS])
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, words.index(start))]
    )
    return tokenizer
