"""Finds the tokenizer that belongs to a model."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from twostroke.errors import TwostrokeError, summary
from twostroke.export.source import Source, location, readable_tokens

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")


def source_tokenizer(source: Source) -> PreTrainedTokenizerBase | None:
    """The one that goes by the model's name, if there is one."""
    if not isinstance(source, PreTrainedModel):
        return read_tokenizer(location(source))
    name = source.name_or_path or ""
    has_vanished = name.startswith(("/", ".")) and not Path(name).exists()
    return read_tokenizer(name) if name and not has_vanished else None


def read_tokenizer(name: str) -> PreTrainedTokenizerBase | None:
    if Path(name).is_dir() and not any(Path(name, file).exists() for file in _TOKENIZER_FILES):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers passes on whatever its file readers raise
        raise TwostrokeError(
            f"cannot load the tokenizer of {name}: {summary(error)}. "
            "Name another with --tokenizer. From Python, tokenizer=False does without one."
        ) from error
    assert isinstance(tokenizer, PreTrainedTokenizerBase)
    # Without a vocabulary file, transformers makes a tokenizer of the special tokens alone.
    return tokenizer if set(tokenizer.get_vocab()) - set(tokenizer.added_tokens_encoder) else None


def check_has_its_sources_vocabulary(model: PreTrainedModel) -> None:
    """A model that was resized after it was loaded keeps its source's name, but not its tokenizer."""
    rows = readable_tokens(model)
    try:
        saved = AutoConfig.from_pretrained(str(model.name_or_path), trust_remote_code=False)
        saved_rows = getattr(saved.get_text_config(), "vocab_size", rows)
        if saved_rows != rows and type(saved) is type(model.config):  # a few embeddings have more rows than that
            with torch.device("meta"):
                saved_rows = readable_tokens(type(model)(saved))
    except (OSError, ValueError, TypeError):  # there is no saved model to compare with
        return
    if saved_rows != rows:
        raise TwostrokeError(
            f"the model has {rows:,} tokens, and {model.name_or_path}, where it came from, has {saved_rows:,}. So the "
            "tokenizer there may not be its own. Pass the right one as tokenizer=, or tokenizer=False for none."
        )
