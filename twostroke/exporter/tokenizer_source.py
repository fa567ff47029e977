"""Finds the tokenizer that belongs to a model, and builds it as sentence-transformers would."""

import copy
from pathlib import Path
from typing import TypeVar

import torch
from tokenizers import Tokenizer, normalizers
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from twostroke.errors import TwostrokeError, summary
from twostroke.exporter.loading.adapter_files import SavedAdapter
from twostroke.exporter.loading.files import has_vocabulary
from twostroke.exporter.loading.kinds import readable_tokens
from twostroke.exporter.loading.sentence_objects import SentenceObject
from twostroke.exporter.sentence_files import SentenceFiles
from twostroke.exporter.source import Source, sentence_files_of, source_name

T = TypeVar("T", bound=Tokenizer | PreTrainedTokenizerBase)

ANOTHER_TOKENIZER = "Name another tokenizer with --tokenizer. From Python, tokenizer=False does without one."
_APPLIED_LATER = ("model_max_length", "truncation_side", "padding_side", "use_fast")  # or with no effect here
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")


def source_tokenizer(source: Source) -> PreTrainedTokenizerBase | None:
    """The one that goes by the model's name, if there is one."""
    if isinstance(source, SentenceObject):
        return source.tokenizer
    name = source_name(source)
    files = sentence_files_of(source)
    if isinstance(source, SavedAdapter):
        return _adapters_tokenizer(source, files)
    return read_tokenizer(name, files, files.subfolder) if name else None


def _adapters_tokenizer(adapter: SavedAdapter, files: SentenceFiles) -> PreTrainedTokenizerBase | None:
    if not adapter.has_tokenizer():
        return read_tokenizer(adapter.base, files, adapter.base_subfolder)
    tokenizer = read_tokenizer(adapter.name, files, adapter.subfolder)
    if tokenizer is None:  # the base's would lack its chat template or its added tokens
        raise TwostrokeError(f"the adapter {adapter.name} holds only part of a tokenizer. {ANOTHER_TOKENIZER}")
    return tokenizer


def check_borrowed_tokenizer(source: Source, model: PreTrainedModel) -> None:
    """The base's tokenizer stands in for a saved adapter's only if no token was added."""
    if isinstance(source, SavedAdapter) and not source.has_tokenizer() and source_tokenizer(source) is not None:
        check_has_its_sources_vocabulary(model)


def read_tokenizer(name: str, files: SentenceFiles, subfolder: str = "") -> PreTrainedTokenizerBase | None:
    if Path(name).is_dir() and not any(Path(name, subfolder, file).exists() for file in _TOKENIZER_FILES):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, subfolder=subfolder, trust_remote_code=False, **files.tokenizer_arguments
        )
    except Exception as error:  # transformers passes on whatever its file readers raise
        raise TwostrokeError(f"cannot load the tokenizer of {name}: {summary(error)}. {ANOTHER_TOKENIZER}") from error
    assert isinstance(tokenizer, PreTrainedTokenizerBase)
    return with_saved_case(tokenizer, files) if has_vocabulary(tokenizer) else None


def check_has_saved_arguments(tokenizer: Tokenizer | PreTrainedTokenizerBase, files: SentenceFiles) -> None:
    """They cannot be applied to a tokenizer that is already built."""
    built_with = getattr(tokenizer, "init_kwargs", {})
    for name, value in files.tokenizer_arguments.items():
        if name not in _APPLIED_LATER and getattr(tokenizer, name, built_with.get(name)) != value:
            raise TwostrokeError(
                f"the model was saved with the tokenizer argument {name}={value!r}, which the given tokenizer lacks. "
                "Load it with that, or give its folder or hub id."
            )


def with_saved_case(tokenizer: T, files: SentenceFiles) -> T:
    """do_lower_case is a normalizer, which unlike str.lower spares special tokens and keeps each token's offsets."""
    if not files.lowercase:
        return tokenizer
    twin = copy.deepcopy(tokenizer)
    backend = getattr(twin, "backend_tokenizer", twin)
    if isinstance(backend, Tokenizer):
        own = backend.normalizer
        steps = [] if own is None else [own]
        if isinstance(own, normalizers.Sequence):
            steps = [own[index] for index in range(len(own))]
        if not any(isinstance(step, normalizers.Lowercase) for step in steps):
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return twin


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
            "tokenizer there may not be its own. Pass the right one as tokenizer= (--tokenizer), or tokenizer=False "
            "for none."
        )
