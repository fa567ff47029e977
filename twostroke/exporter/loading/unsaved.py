"""Refuses a SentenceTransformer or a CrossEncoder that holds something in memory which its saved files leave out."""

from typing import Any

import torch

from twostroke.errors import UnsupportedModelError
from twostroke.exporter.loading.compiled import has_compiled_forward
from twostroke.exporter.sentence_modules import activation_named, list_modules

_METHODS = ("forward", "encode", "predict", "preprocess", "tokenize")
_LIBRARIES = ("sentence_transformers.", "torch.")
_IDLE_SETTINGS = ("training", "inplace")


def check_all_is_saved(source: Any, modules: list[Any], folder: str, saved_activation: str | None) -> None:
    """`folder` holds what the library saved of the source, whose modules these are."""
    kind = type(source).__name__
    first, *later = modules
    _check_runs_stock_code(source, f"the {kind}")
    _check_runs_stock_code(first, f"the {kind}'s Transformer")
    for module, entry in zip(later, list_modules(folder)[1:], strict=True):
        place = f"the {kind}'s {entry.path}"
        _check_runs_stock_code(module, place)
        if entry.class_name == "Dropout":
            continue
        with torch.random.fork_rng(devices=[]):  # a new layer draws its weights
            saved = dict(type(module).load(folder, subfolder=entry.path).named_children())
        for name, layer in module.named_children():
            _check_layer(layer, saved.get(name), f"{name} of {place}")
    if saved_activation is not None:
        stock = getattr(torch.nn, activation_named(saved_activation, f"the {kind}'s activation_fn"))
        _check_layer(source.activation_fn, stock(), f"the {kind}'s activation_fn")


def _check_layer(layer: torch.nn.Module, saved: torch.nn.Module | None, place: str) -> None:
    _check_runs_stock_code(layer, place)
    if saved is None or type(layer) is not type(saved) or _settings(layer) != _settings(saved):
        raise UnsupportedModelError(
            f"{place} is {layer!r}, which sentence-transformers saves as {saved!r}, and a bundle holds only what is "
            "saved. Set it to that. Or leave it out, and apply your own to the answers."
        )


def _settings(layer: torch.nn.Module) -> dict[str, Any]:
    settings = {name: value for name, value in vars(layer).items() if name[0] != "_" and name not in _IDLE_SETTINGS}
    if isinstance(layer, torch.nn.Softmax | torch.nn.LogSoftmax) and layer.dim in (1, -1):
        settings["dim"] = None  # of a matrix, all three are the same axis
    return settings


def _check_runs_stock_code(module: torch.nn.Module, place: str) -> None:
    subclasses = [kind for kind in type(module).__mro__ if not kind.__module__.startswith(_LIBRARIES)]
    replaced = {name for kind in subclasses for name in vars(kind)}
    assigned = set(vars(module))
    is_autocast = "_original_forward" in assigned  # accelerate's mixed precision leaves it so after training
    if is_autocast or has_compiled_forward(module):
        assigned.discard("forward")
    own = [f"its own {name}" for name in _METHODS if name in replaced | assigned]
    if module._forward_hooks or module._forward_pre_hooks:
        own.append("a forward hook")
    if own:
        raise UnsupportedModelError(
            f"{place} has {own[0]}, which sentence-transformers does not save, and a bundle holds only what is saved. "
            "Remove it, or wrap the model in a torch module for export_module."
        )
