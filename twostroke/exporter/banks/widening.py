"""Lets a 16-bit bank compute in fp32 without widening all of its experts for each one that it reads."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


class WidenWhenRead(torch.nn.Module):
    """A parametrization, for weights that are stacked by expert."""

    def forward(self, weights: torch.Tensor) -> torch.Tensor:
        return weights.as_subclass(_Stack)


class _Stack(torch.Tensor):
    """To every function it is fp32. Indexing widens only what it picks."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[0], cls):
            stack, index = args
            return stack.as_subclass(torch.Tensor)[index].float()
        if func == torch.Tensor.shape.__get__:  # type: ignore[attr-defined]
            return args[0].as_subclass(torch.Tensor).shape
        args, kwargs = pytree.tree_map_only(cls, _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(stack: _Stack) -> torch.Tensor:
    return stack.as_subclass(torch.Tensor).float()
