"""Finds a model's files, in a folder or on the hub, and words the failures of reading them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from twostroke.errors import TwostrokeError, UnsupportedModelError, summary


class UnreachableFilesError(TwostrokeError):
    """The hub did not say whether the model has such files."""


def folder_or_hub_id(given: str | os.PathLike[str]) -> str:
    """A folder that exists, or what can only be a hub id."""
    path = Path(given).expanduser()
    if path.is_dir():
        return str(path)
    if path.exists():
        check_is_not_gguf([path])
        raise TwostrokeError(f"{path} is a file. Give the folder that holds the weights and config.json.")
    if not isinstance(given, str) or given.startswith(("/", ".", "~")) or given.count("/") > 1:
        raise TwostrokeError(f"the folder {path} does not exist. Give a model's folder, or its hub id.")
    return given


def check_is_not_gguf(files: list[Path]) -> None:
    for file in files:
        if file.suffix == ".gguf":
            raise UnsupportedModelError(
                f"{file} is in llama.cpp's GGUF format, which is not supported. Export the transformers checkpoint "
                "that it was made from, with --quantize if it should be small."
            )


def find_file(name: str, file: str, subfolder: str = "") -> Path | None:
    """Downloads it if the model is on the hub. Offline, the cache is all that there is."""
    with reading(name):
        try:
            found = cached_file(name, file, subfolder=subfolder, _raise_exceptions_for_missing_entries=False)
        except OSError as error:
            raise UnreachableFilesError(f"cannot load {name}: {summary(error)}.") from error
    return Path(found) if found else None


def read_settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise TwostrokeError(f"{file} is not a JSON object in UTF-8: {error}. Repair it.") from error


def read_tensors(file: Path) -> dict[str, torch.Tensor]:
    """From safetensors, or from a pickle, of which no code is run."""
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    tensors: dict[str, torch.Tensor] = torch.load(file, map_location="cpu", weights_only=True)
    return tensors


def has_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Without a vocabulary file, transformers makes a tokenizer of the special tokens alone."""
    return not set(tokenizer.get_vocab()) <= set(tokenizer.added_tokens_encoder)


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except TwostrokeError:
        raise
    except Exception as error:  # transformers passes on whatever its file readers raise
        if "trust_remote_code" in str(error):
            raise UnsupportedModelError(
                f"{name} needs code of its own, and twostroke runs none from a model."
            ) from None
        if "weights_only" in str(error):
            raise TwostrokeError(
                f"the weights file of {name} is damaged, or holds more than tensors. Save it as safetensors."
            ) from error
        raise TwostrokeError(f"cannot load {name}: {summary(error)}.") from error
