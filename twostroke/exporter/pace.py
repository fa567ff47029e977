"""Tells a progress bar how far torch is within one pass over a model, which for a large one takes a minute."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def paced(model: torch.nn.Module, advance: Callable[[float], object], cost: float) -> Iterator[None]:
    """Meanwhile each pass advances by `cost`, a share of it after each block."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    blocks: list[torch.nn.Module] = [*layers] or [model]

    def after_block(*_: object) -> None:
        advance(cost / len(blocks))

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(after_block))
        yield
