"""Finds a model's blocks, and moves a progress bar with them: one pass over a large model takes a minute."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers.modeling_layers import GradientCheckpointingLayer


@contextmanager
def paced(model: torch.nn.Module, advance: Callable[[float], object], cost: float) -> Iterator[None]:
    """Meanwhile each pass advances by `cost`, a share of it after each block."""
    blocks = blocks_of(model) or [model]

    def after_block(*_: object) -> None:
        advance(cost / len(blocks))

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(after_block))
        yield


def blocks_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers that transformers itself would compute again for a backward pass, less those inside another."""
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return list(dict.fromkeys(block for child in module.children() for block in blocks_of(child)))
