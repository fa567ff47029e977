"""Lets the probe read a mask that looks each token up in a table which holds one value.

A multimodal model may mark the tokens of its images so, and with text alone marks none. Its table is as long as the
probe's few tokens, and the probe tries the mask at every position.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FILLS = {torch.full, torch.zeros, torch.ones, torch.full_like, torch.zeros_like, torch.ones_like}


class EndlessConstants(TorchFunctionMode):
    """A tensor that was filled with one value, and never written to, has that value past its end too.

    It is not enough that its values are equal: a table that is computed from the tokens may differ for other tokens.
    """

    def __init__(self) -> None:
        super().__init__()
        self._filled: dict[int, torch.Tensor] = {}  # by id

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and self._is_constant(args[0]) and _are_integer_tensors(args[1]):
            table, indices = args
            args = (table, tuple(index.clamp(max=0) for index in indices))
        result = func(*args, **(kwargs or {}))
        if func in _FILLS and not result.is_inference():  # such a tensor does not count its writes
            self._filled[id(result)] = result
        return result

    def _is_constant(self, table: torch.Tensor) -> bool:
        return id(table) in self._filled and table._version == 0


def _are_integer_tensors(indices: object) -> bool:
    if not isinstance(indices, tuple):
        return False
    return all(isinstance(index, torch.Tensor) and index.dtype == torch.int64 for index in indices)
