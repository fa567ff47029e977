"""The tokenizer and the generation defaults that go into a bundle."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from twostroke.bundle import names
from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.export.fairseq.folder import read_tokenizer
from twostroke.export.fairseq.modeling import FairseqForCausalLM
from twostroke.export.source import Source, location

_SAMPLES = ("Hello, world!", "  two  spaces\nand a line", "naïve 你好 🙂 12345")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class TextModel:
    """What the runtime needs of a transformers tokenizer."""

    tokenizer: Tokenizer
    chat_templates: dict[str, str]
    special_tokens: dict[str, str]
    has_token_types: bool = True
    max_length: int = 2**31
    truncation_side: Literal["left", "right"] = "right"


def load_text_model(source: Source, model: PreTrainedModel, given: object) -> TextModel | None:
    """The caller's tokenizer, or else the one that goes by the model's name, if there is one."""
    if given is False:
        return None
    if isinstance(given, Tokenizer):
        return TextModel(_unbounded(given), {}, {})
    if isinstance(given, str | os.PathLike):
        if (found := _read(location(given))) is None:
            raise TwostrokeError(f"{given} holds no tokenizer.")
        return _convert(found)
    if isinstance(given, PreTrainedTokenizerBase):
        return _convert(given)
    if given is not None:
        raise TwostrokeError(f"a tokenizer is a hub id, a folder or a loaded one, not a {type(given).__name__}.")
    if isinstance(model, FairseqForCausalLM) and not isinstance(source, PreTrainedModel):
        return TextModel(read_tokenizer(Path(location(source)), model), {}, {})
    name = (source.name_or_path or "") if isinstance(source, PreTrainedModel) else location(source)
    vanished = name.startswith(("/", ".")) and not Path(name).exists()
    found = _read(name) if name and not vanished else None
    return _convert(found) if found is not None else None


def generation_defaults(source: Source, model: PreTrainedModel) -> dict[str, Any]:
    file = None if isinstance(source, PreTrainedModel) else Path(location(source), names.GENERATION_CONFIG)
    if file and file.is_file():  # transformers passes over one that it cannot parse
        try:
            settings = dict(json.loads(file.read_text(encoding="utf-8-sig")))
        except (ValueError, TypeError) as error:
            raise TwostrokeError(f"{file} is not a JSON object in UTF-8: {error}. Repair it.") from error
    else:
        settings = json.loads(model.generation_config.to_json_string(use_diff=True))
    known = vars(GenerationConfig())  # transformers gives no meaning to any other key
    return {name: value for name, value in settings.items() if name in known and value is not None}


def _read(name: str) -> PreTrainedTokenizerBase | None:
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


def _convert(original: PreTrainedTokenizerBase) -> TextModel:
    backend = getattr(original, "backend_tokenizer", None)
    tokenizer = backend and _unbounded(backend)
    if not tokenizer or any(tokenizer.encode(text).ids != original.encode(text) for text in _SAMPLES):
        raise UnsupportedModelError(
            f"{type(original).__name__} cannot be stored as a tokenizer.json that gives the same ids. "
            "Name a tokenizer that has that file with --tokenizer (tokenizer=)."
        )
    templates = original.chat_template or {}
    special = {name: token for name, token in original.special_tokens_map.items() if isinstance(token, str)}
    return TextModel(
        tokenizer,
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
        special_tokens=special,
        has_token_types="token_type_ids" in original.model_input_names,
        max_length=int(min(original.model_max_length, 2**31)),
        truncation_side="left" if original.truncation_side == "left" else "right",
    )


def _unbounded(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that neither cuts nor pads, whatever the last call or the saved file left switched on."""
    twin = Tokenizer.from_str(tokenizer.to_str())
    twin.no_truncation()
    twin.no_padding()
    return twin
