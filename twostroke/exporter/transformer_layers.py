"""Keeps torch.nn's transformer layers on their ordinary path, which is the one that can be traced."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_HINTS = ("is_causal", "tgt_is_causal")


def apply_masks_as_given(model: torch.nn.Module) -> None:
    """Without a hint, an encoder or a decoder reads its mask's values, to learn whether a faster kernel would do."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoder | torch.nn.TransformerDecoder):
            module.register_forward_pre_hook(_hint_not_causal, with_kwargs=True)


@contextmanager
def without_fast_path() -> Iterator[None]:
    """torch takes it only when gradients are off. On it, TransformerEncoder gives zeros at the padding."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def meets_padding(model: torch.nn.Module, run: Callable[[], object]) -> bool:
    """Whether a run gives a padding mask to an encoder whose fast path would zero the padding."""
    masks = []

    def note(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        call = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        if call.get("mask") is None:
            masks.append(call.get("src_key_padding_mask"))

    encoders = [each for each in model.modules() if getattr(each, "use_nested_tensor", False)]
    hooks = [each.register_forward_pre_hook(note, with_kwargs=True) for each in encoders]
    if hooks:
        run()
    for hook in hooks:
        hook.remove()
    return any(mask is not None for mask in masks)


def _hint_not_causal(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    call = inspect.signature(module.forward).bind(*args, **kwargs)
    call.apply_defaults()
    for name in _HINTS:
        if name in call.arguments and call.arguments[name] is None:
            call.arguments[name] = False
    return call.args, call.kwargs
