"""Settles what sentence-transformers does around a model, from its files, its config and its tokenizer."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from twostroke.bundle.manifest import Activation, Dense, Recipe, SavedPrompt
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.loading.kinds import head_of
from twostroke.exporter.logit_score import LogitScoreForSequenceClassification
from twostroke.exporter.sentence_files import STOCK_PROMPTS, SentenceFiles
from twostroke.exporter.sentence_modules import activation_named
from twostroke.exporter.text_files import TextModel


def make_recipe(files: SentenceFiles, model: PreTrainedModel, text: TextModel | None, max_length: int) -> Recipe:
    """`max_length` is the most tokens that the bundle holds."""
    is_classifier = head_of(type(model)) == "sequence" or files.kind == "CrossEncoder"
    length = _length(files, model, text, max_length)
    saved = files.prompts if is_classifier else STOCK_PROMPTS | files.prompts
    prompts = {}
    for name, prompt in saved.items():
        unpooled = 0
        if text and not files.include_prompt and files.chat is None:  # in a chat, the prompt is always pooled
            unpooled = _prompt_tokens(prompt, text.original, length)
        prompts[name] = SavedPrompt(prompt, unpooled)

    refusal = files.unknown_because
    if files.pads_to_length and text and text.original and _reads_padding(model, text.original, max_length):
        refusal = 'its processing_kwargs set padding to "max_length", and that padding changes its answers'
    older_marks = ("sentence_transformers", "sbert_ce_default_activation_function")
    is_cross_encoder = files.kind == "CrossEncoder" or any(hasattr(model.config, mark) for mark in older_marks)
    return Recipe(
        length=length,
        encode_cuts=(is_cross_encoder and length < max_length) if is_classifier else files.pooling is not None,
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
    return min(length, max_length if _has_position_table(model, max_length) else 2**31)


def _has_position_table(model: PreTrainedModel, max_length: int) -> bool:
    tables = [each for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    return any(each is not model.get_input_embeddings() and len(each.weight) >= max_length for each in tables)


def _reads_padding(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int) -> bool:
    """On the left, padding moves the positions. On the right, a head that does not know it may take it for the text."""
    if tokenizer.padding_side == "left" or isinstance(model, LogitScoreForSequenceClassification):
        return _has_position_table(model, max_length)
    known = getattr(model.config.get_text_config(), "pad_token_id", None)
    return head_of(type(model)) == "sequence" and known != tokenizer.pad_token_id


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
        return "Sigmoid" if _labels(files, config) == 1 else "Identity"
    return activation_named(name, "its activation_fn")


def _labels(files: SentenceFiles, config: PreTrainedConfig) -> int:
    layers = files.pooling.after if files.pooling else ()
    widths = [layer.outputs for layer in layers if isinstance(layer, Dense)]
    return widths[-1] if widths else len(config.id2label or ())
