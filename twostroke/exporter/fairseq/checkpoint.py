"""Reads a fairseq checkpoint's weights and settings, and runs none of its code."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch

from twostroke.errors import TwostrokeError, summary


class _Inert:
    """Takes the place of each class or function that the file names, and only holds what it is given."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def read_checkpoint(file: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The model's tensors, and its settings over those of its task."""
    content = _unpickled(file)
    if not isinstance(content, dict) or not isinstance(content.get("model"), dict):
        raise TwostrokeError(f"{file} is not a fairseq checkpoint: it has no model.")
    config = _plain(content.get("cfg")) or {"model": _plain(content.get("args"))}
    if not isinstance(config, dict) or not isinstance(config.get("model"), dict):
        raise TwostrokeError(f"{file} is not a fairseq checkpoint: it has neither cfg nor args.")
    settings = {}
    for name, value in (*(config.get("task") or {}).items(), *config["model"].items()):
        value = _interpolated(value, config)
        if value is not None:
            settings[name] = value
    return content["model"], settings


def _interpolated(value: Any, config: dict[str, Any]) -> Any:
    """omegaconf writes "${task.name}" for the value of another setting."""
    link = re.fullmatch(r"\$\{(.+)\}", value) if isinstance(value, str) else None
    if link is None:
        return value
    found: Any = config
    for key in link[1].split("."):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _unpickled(file: Path) -> object:
    stand_ins: dict[str, type] = {}
    while True:
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            wanted = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not wanted or wanted[1] in stand_ins:
                raise TwostrokeError(
                    f"{file} is damaged, or holds code as well as data, so it is not loaded."
                ) from error
            stand_ins[wanted[1]] = type("Inert", (_Inert,), {})
        except Exception as error:  # torch passes on whatever its readers raise
            raise TwostrokeError(f"cannot read {file}: {summary(error)}.") from error


def _plain(value: Any) -> Any:
    """argparse's and omegaconf's objects as dicts and values."""
    if isinstance(value, _Inert):
        state = vars(value)
        if "arguments" in state and len(state["arguments"]) == 1:  # an enum
            return state["arguments"][0]
        return _plain(state.get("_content", state.get("_val", state)))
    return {name: _plain(each) for name, each in value.items()} if isinstance(value, dict) else value
