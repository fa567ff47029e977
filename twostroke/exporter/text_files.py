"""The tokenizer and the generation defaults that go into a bundle."""

import copy
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
from tokenizers import Tokenizer, models
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from twostroke.bundle import names
from twostroke.bundle.manifest import TextSettings
from twostroke.errors import TwostrokeError, UnsupportedModelError
from twostroke.exporter.fairseq import folder as fairseq
from twostroke.exporter.fairseq.modeling import FairseqForCausalLM
from twostroke.exporter.loading.files import read_settings
from twostroke.exporter.loading.kinds import readable_tokens
from twostroke.exporter.loading.own_code import check_tokenizer_class
from twostroke.exporter.loading.sentence_objects import SentenceObject
from twostroke.exporter.source import Source, location, sentence_files_of
from twostroke.exporter.text_cases import added_tokens, record_cases, text_around
from twostroke.exporter.tokenizer_source import (
    ANOTHER_TOKENIZER,
    check_has_its_sources_vocabulary,
    check_has_saved_arguments,
    read_tokenizer,
    source_tokenizer,
    with_saved_case,
)
from twostroke.text.cases import TextCase, differences
from twostroke.text.chat import ChatEncoder
from twostroke.text.codec import Codec


@dataclass(frozen=True)
class TextModel:
    """What the runtime needs of a transformers tokenizer."""

    tokenizer: Tokenizer
    settings: TextSettings
    original: PreTrainedTokenizerBase | None = None
    chat_templates: dict[str, str] = field(default_factory=dict)
    special_tokens: dict[str, str] = field(default_factory=dict)
    cases: list[TextCase] = field(default_factory=list)
    has_token_types: bool = True
    max_length: int = 2**31
    truncation_side: Literal["left", "right"] = "right"

    def save(self, folder: Path) -> None:
        self.tokenizer.save(str(folder / names.TOKENIZER), pretty=False)
        if self.cases:
            (folder / names.TEXT_CASES).write_bytes(msgspec.json.encode(self.cases))


def load_text_model(source: Source, model: PreTrainedModel, given: object) -> TextModel | None:
    """The caller's tokenizer, or else the one that goes by the model's name, if there is one."""
    original = _find(source, model, given)
    if original is None:
        return None
    if isinstance(original, Tokenizer):
        settings = TextSettings(replaces_sources=given is not None, split_special_tokens=original.encode_special_tokens)
        text = TextModel(_unbounded(original), settings)
    else:
        text = _convert(original, model.can_generate(), None if given is None else source)
    _check_fits(text.tokenizer, readable_tokens(model))
    return text


def generation_defaults(source: Source, model: PreTrainedModel) -> dict[str, Any]:
    file = None if isinstance(source, PreTrainedModel) else Path(location(source), names.GENERATION_CONFIG)
    if file and file.is_file():  # transformers passes over one that it cannot parse
        settings = read_settings(file)
    else:
        settings = json.loads(model.generation_config.to_json_string(use_diff=True))
    known = vars(GenerationConfig())  # transformers gives no meaning to any other key
    return {name: value for name, value in settings.items() if name in known and value is not None}


def _find(source: Source, model: PreTrainedModel, given: object) -> PreTrainedTokenizerBase | Tokenizer | None:
    if given is False:
        return None
    if isinstance(given, Tokenizer | PreTrainedTokenizerBase):
        files = sentence_files_of(source)
        check_has_saved_arguments(given, files)
        return with_saved_case(given, files)
    if isinstance(given, str | os.PathLike):
        named = read_tokenizer(location(given), sentence_files_of(source))
        if named is None:
            raise TwostrokeError(f"{given} holds no tokenizer.")
        if not model.can_generate():
            check_tokenizer_class(named, None)
        return named
    if given is not None:
        raise TwostrokeError(f"a tokenizer is a hub id, a folder or a loaded one, not a {type(given).__name__}.")
    if isinstance(model, FairseqForCausalLM) and not isinstance(source, PreTrainedModel):
        return fairseq.read_tokenizer(Path(location(source)), model)
    found = source_tokenizer(source)
    if found is not None and isinstance(source, PreTrainedModel):
        check_has_its_sources_vocabulary(source)
    if found is not None and not model.can_generate() and not isinstance(source, SentenceObject):
        check_tokenizer_class(found, model.config)
    return found


def _convert(original: PreTrainedTokenizerBase, generates: bool, replaced: Source | None) -> TextModel:
    """Refuses unless the result gives what the original does. `replaced` is a model that it was not found with."""
    name = type(original).__name__
    backend = getattr(original, "backend_tokenizer", None)
    if backend is None:
        raise UnsupportedModelError(
            f"{name} has code of its own, and cannot be stored as a tokenizer.json. {ANOTHER_TOKENIZER}"
        )
    tokenizer = _unbounded(backend)
    settings = _settings(original, tokenizer)
    own_code = tuple(_tokens_with_own_code(original, Codec(tokenizer, settings)))
    settings = msgspec.structs.replace(settings, refused_tokens=own_code)

    templates = original.chat_template or {}
    templates = {"default": templates} if isinstance(templates, str) else dict(templates)
    special = {name: token for name, token in original.special_tokens_map.items() if isinstance(token, str)}
    codec = Codec(tokenizer, settings)
    chat = ChatEncoder(codec, templates, special)
    cases = record_cases(original, codec, chat if generates else None)
    difference = next(differences(cases, codec, chat), None)
    if difference:
        raise UnsupportedModelError(
            f"{name} does something that a bundle cannot hold: {difference}. {ANOTHER_TOKENIZER}"
        )
    if replaced is not None and _has_another_tokenizer(replaced, codec, chat, generates):
        settings = msgspec.structs.replace(settings, replaces_sources=True)
    return TextModel(
        tokenizer,
        settings,
        original,
        chat_templates=templates,
        special_tokens=special,
        cases=cases,
        has_token_types="token_type_ids" in original.model_input_names,
        max_length=int(min(original.model_max_length, 2**31)),
        truncation_side="left" if original.truncation_side == "left" else "right",
    )


def _settings(original: PreTrainedTokenizerBase, tokenizer: Tokenizer) -> TextSettings:
    cleans_bpe = original.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    may_clean = cleans_bpe or not isinstance(tokenizer.model, models.BPE)
    control_tokens = original.chat_control_tokens
    return TextSettings(
        tokenizer_class=type(original).__name__,
        split_special_tokens=bool(original.split_special_tokens),
        clean_up_spaces=bool(original.clean_up_tokenization_spaces and may_clean),
        chat_control_tokens=None if control_tokens is None else tuple(control_tokens),
    )


def _tokens_with_own_code(original: PreTrainedTokenizerBase, codec: Codec) -> Iterator[str]:
    """Such as a mark at which a class splits a text, to have the middle filled in."""

    def agrees(twin: PreTrainedTokenizerBase, token: str) -> bool:
        text = text_around(token)
        try:
            return bool(twin(text)["input_ids"] == codec.encode(text).ids)
        except Exception:  # whatever the class raises
            return False

    twin = copy.deepcopy(original)  # such code may leave the tokenizer changed
    if not agrees(twin, "and"):  # then the difference is not in any token
        return
    for token in added_tokens(original):
        if not agrees(twin, token):
            yield token
            if not agrees(twin, "and"):
                twin = copy.deepcopy(original)


def _has_another_tokenizer(source: Source, codec: Codec, chat: ChatEncoder, generates: bool) -> bool:
    try:
        own = source_tokenizer(source)
        if own is None:
            return False
        cases = record_cases(own, codec, chat if generates else None)
    except TwostrokeError:  # which may be why the caller gave one
        return True
    return own.get_vocab() != codec.tokenizer.get_vocab() or any(differences(cases, codec, chat))


def _check_fits(tokenizer: Tokenizer, rows: int) -> None:
    """An added token past the embedding is common, and harmless: a prompt that holds it is refused."""
    added = tokenizer.get_added_tokens_decoder()
    ordinary = (index for index in tokenizer.get_vocab(with_added_tokens=False).values() if index not in added)
    count = max(ordinary, default=-1) + 1
    if count > rows:
        raise TwostrokeError(
            f"the tokenizer has {count:,} ordinary tokens, and the model's embedding has {rows:,}, so it is another "
            f"model's. {ANOTHER_TOKENIZER}"
        )


def _unbounded(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that neither cuts nor pads, whatever the last call or the saved file left switched on."""
    twin = Tokenizer.from_str(tokenizer.to_str())
    twin.no_truncation()
    twin.no_padding()
    return twin
