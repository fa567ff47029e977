"""Undoes torch.compile, which wraps a module or its forward, and puts `_orig_mod.` into the names that it saves."""

import inspect
from typing import Any

import torch

_INNER = "_orig_mod"
# For transformers' key_mapping, in which a pattern acts once: one for a compiled model, one for its compiled blocks.
SAVED_NAMES = {rf"^{_INNER}\.": "", rf"{_INNER}\.": ""}


def plain_name(name: str) -> str:
    return name.replace(f"{_INNER}.", "")


def uncompiled(module: Any) -> Any:
    while isinstance(module, torch.nn.Module) and _INNER in module._modules:
        module = module._modules[_INNER]
    return module


def has_compiled_parts(model: torch.nn.Module) -> bool:
    return any(uncompiled(module) is not module or has_compiled_forward(module) for module in model.modules())


def uncompile_parts(model: torch.nn.Module) -> None:
    """Changes the model, which must be a private copy."""
    if has_compiled_forward(model):  # a copy's is still bound to the module that it was copied from
        del model.forward
    for name, child in list(model._modules.items()):
        if child is not None:
            setattr(model, name, uncompiled(child))
            uncompile_parts(uncompiled(child))


def has_compiled_forward(module: torch.nn.Module) -> bool:
    """As after `model.forward = torch.compile(model.forward)`."""
    forward = vars(module).get("forward")
    if forward is None or not hasattr(forward, "_torchdynamo_orig_callable"):
        return False
    return inspect.unwrap(_function(inspect.unwrap(forward))) is inspect.unwrap(type(module).forward)


def _function(method: Any) -> Any:
    return getattr(method, "__func__", method)
