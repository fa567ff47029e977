"""Reads how a sentence-transformers model makes one vector of a text."""

import json
from pathlib import Path
from typing import Any

import msgspec
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from twostroke.bundle.manifest import Pooling
from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.export.source import Source, location

_FLAGS = {  # how older files name the modes, in the order in which their vectors are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def read_pooling(source: Source) -> Pooling | None:
    """None unless the model's own files make it a sentence-transformers model."""
    if isinstance(source, PreTrainedModel):
        name = source.name_or_path or ""
        if source.base_model is not source or not name or (name.startswith(("/", ".")) and not Path(name).exists()):
            return None
    elif not isinstance(source, str | Path):
        return None
    else:
        name = location(source)
    try:
        modules = {each["type"].rpartition(".")[2]: each["path"] for each in _read(name, "modules.json")}
        if set(modules) <= {"Transformer"}:  # a cross-encoder, or no such model at all
            return None
        if odd := set(modules) - {"Transformer", "Pooling", "Normalize"}:
            raise UnsupportedModelError(
                f"this sentence-transformers model has a {min(odd)} module, which is not supported."
            )
        pooling, text = _read(name, f"{modules['Pooling']}/config.json"), _read(name, "sentence_bert_config.json")
        if "message" in text.get("modality_config", ()) or text.get("processing_kwargs"):
            raise UnsupportedModelError(
                "this model puts texts through a chat template or a processor, which is not supported."
            )
        whole = _read(name, "config_sentence_transformers.json")
        prefix = whole["prompts"][whole["default_prompt_name"]] if whole.get("default_prompt_name") else ""
        if prefix and not pooling.get("include_prompt", True):
            raise UnsupportedModelError("this model leaves its prompt out of its pooling, which is not supported.")
        modes = pooling.get("pooling_mode") or [
            mode for key, mode in _FLAGS.items() if pooling.get(f"pooling_mode_{key}")
        ]
        fields = {"modes": [modes] if isinstance(modes, str) else modes, "normalize": "Normalize" in modules}
        fields |= {
            "prefix": prefix,
            "lowercase": text.get("do_lower_case", False),
            "length": text.get("max_seq_length"),
        }
        return msgspec.convert(fields | {"width": whole.get("truncate_dim")}, Pooling)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TwostrokeError(f"cannot read the sentence-transformers files of {name}: {summary(error)}.") from error


def _read(name: str, file: str) -> Any:
    try:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise TwostrokeError(f"cannot load {name}: {summary(error)}.") from error
    return json.loads(Path(path).read_text(encoding="utf-8-sig")) if path else {}
