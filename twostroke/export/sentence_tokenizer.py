"""Builds a model's tokenizer as sentence-transformers does."""

import copy
import os

from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from twostroke.errors import TwostrokeError, summary
from twostroke.export.sentence_files import SentenceFiles
from twostroke.export.source import Source, location, sentence_files_of, source_name


def sentence_tokenizer(source: Source, given: object = None) -> object:
    """What `load_text_model` should be given in place of `given`. That is `given` itself, if the files add nothing.

    A tokenizer that the caller loaded keeps its own arguments, and is left as it was.
    """
    files = sentence_files_of(source)
    # To leave a prompt out of the pooling, export needs the tokenizer's own list of special tokens.
    if not (files.subfolder or files.tokenizer_arguments or files.lowercase or not files.include_prompt):
        return given
    tokenizer: object
    if given is None:
        tokenizer = _load(source_name(source), files.subfolder, files)
    elif isinstance(given, str | os.PathLike):
        tokenizer = _load(location(given), "", files)
    else:
        tokenizer = copy.deepcopy(given)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if files.lowercase and isinstance(backend, Tokenizer):
        _add_lowercasing(backend)
    return tokenizer


def _load(name: str, subfolder: str, files: SentenceFiles) -> PreTrainedTokenizerBase:
    remedy = "Name another with --tokenizer. From Python, tokenizer=False does without one."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, subfolder=subfolder, trust_remote_code=False, **files.tokenizer_arguments
        )
    except Exception as error:  # transformers passes on whatever its file readers raise
        raise TwostrokeError(f"cannot load the tokenizer of {name}: {summary(error)}. {remedy}") from error
    assert isinstance(tokenizer, PreTrainedTokenizerBase)
    if set(tokenizer.get_vocab()) <= set(tokenizer.added_tokens_encoder):
        raise TwostrokeError(f"{name} holds no tokenizer's vocabulary. {remedy}")
    return tokenizer


def _add_lowercasing(tokenizer: Tokenizer) -> None:
    """As a normalizer, which unlike str.lower spares special tokens and keeps each token's offsets."""
    own = tokenizer.normalizer
    steps = [] if own is None else [own]
    if isinstance(own, normalizers.Sequence):
        steps = [own[index] for index in range(len(own))]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
