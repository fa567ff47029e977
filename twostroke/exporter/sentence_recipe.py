"""Settles what sentence-transformers does around a model, from its files, its config and its tokenizer."""

from typing import get_args

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from twostroke.bundle.manifest import Activation, Recipe, SavedPrompt
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.sentence_files import STOCK_PROMPTS, SentenceFiles
from twostroke.exporter.source import head_of
from twostroke.exporter.text_files import TextModel

_TORCH_MODULES = ("torch.nn", "torch.nn.modules", "torch.nn.modules.activation", "torch.nn.modules.linear")
_ACTIVATIONS: dict[str, Activation] = {
    f"{module}.{name}": name for module in _TORCH_MODULES for name in get_args(Activation)
}


def make_recipe(files: SentenceFiles, model: PreTrainedModel, text: TextModel | None, max_length: int) -> Recipe:
    """`max_length` is the most tokens that the bundle holds."""
    is_classifier = head_of(type(model)) == "sequence"
    length = _length(files, model, text, max_length)
    saved = files.prompts if is_classifier else STOCK_PROMPTS | files.prompts
    prompts = {}
    for name, prompt in saved.items():
        unpooled = _prompt_tokens(prompt, text.original, length) if text and not files.include_prompt else 0
        prompts[name] = SavedPrompt(prompt, unpooled)

    refusal = files.unknown_because
    if files.kind is None and text and text.chat_templates:
        refusal = "sentence-transformers would put its texts through its tokenizer's chat template"
    older_marks = ("sentence_transformers", "sbert_ce_default_activation_function")
    is_cross_encoder = files.kind == "CrossEncoder" or any(hasattr(model.config, mark) for mark in older_marks)
    return Recipe(
        length=length,
        encode_cuts=files.pooling is not None or (is_classifier and is_cross_encoder and length < max_length),
        prompts=prompts,
        default_prompt_name=files.default_prompt_name,
        activation=_activation(files, model.config) if is_classifier else "Identity",
        refusal=refusal,
        default_pooling="lasttoken" if _was_causal_lm(model.config) else "mean",
    )


def _was_causal_lm(config: PreTrainedConfig) -> bool:
    saved_as = config.architectures or [""]
    return saved_as[0].endswith("ForCausalLM") and bool(getattr(config, "is_causal", True))


def _length(files: SentenceFiles, model: PreTrainedModel, text: TextModel | None, max_length: int) -> int:
    """It may be past `max_length`: a text that sentence-transformers reads further is then refused, not cut short."""
    claimed = getattr(model.config, "max_position_embeddings", None) or max_length
    saved = files.saved_tokenizer.get("model_max_length")  # it holds even if export was given another tokenizer
    bounds = [text.max_length if text else claimed, max(claimed, max_length), *filter(None, [saved])]
    length = files.length or int(min(bounds))
    # A table of positions ends where the bundle does, and sentence-transformers fails past it.
    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    has_positions = any(each is not model.get_input_embeddings() and len(each.weight) >= max_length for each in tables)
    return min(length, max_length if has_positions else 2**31)


def _prompt_tokens(prompt: str, tokenizer: PreTrainedTokenizerBase | None, length: int) -> int:
    """How many of a text's first tokens count as the prompt's: those of the prompt alone, less a special last one."""
    if not prompt:
        return 0
    if tokenizer is None:
        raise UnsupportedModelError("it has include_prompt off, which needs a tokenizer that transformers loaded")
    ids = tokenizer.encode(prompt, truncation=True, max_length=length)
    ends_with_special = bool(ids) and ids[-1] in tokenizer.all_special_ids
    return len(ids) - 1 if ends_with_special else len(ids)


def _activation(files: SentenceFiles, config: PreTrainedConfig) -> Activation:
    """Each age of sentence-transformers saved it in another place. The newest counts."""
    in_config = getattr(config, "sentence_transformers", None) or {}
    oldest = getattr(config, "sbert_ce_default_activation_function", None)
    name = files.activation or in_config.get("activation_fn", oldest)
    if name is None:
        return "Sigmoid" if config.num_labels == 1 else "Identity"
    if str(name) not in _ACTIVATIONS:
        raise UnsupportedModelError(
            f"its activation_fn is {name}, and only torch.nn's {', '.join(get_args(Activation))} are supported. "
            "Save it with torch.nn.Identity, and apply your own to the scores"
        )
    return _ACTIVATIONS[name]
