"""An fp32 tensor that is held in 16 bits, so that a 16-bit model computes in fp32 with no more memory.

To a model, such a tensor is fp32 like any other. Each operator widens only what it reads, for as long as it runs.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

NARROW = (torch.bfloat16, torch.float16)
_STRIP = 2**21  # numbers that a product widens at a time: few enough to stay in the CPU's cache
_of_thread = threading.local()
_aten = torch.ops.aten
_LOOKUPS = (_aten.embedding.default, _aten.index.Tensor, _aten.index_select.default)
_COPIES = (_aten.clone.default, _aten.cat.default, _aten.stack.default)


@dataclass
class _Storage:
    """What a tensor and its views share. The first write replaces the numbers with a private copy in fp32."""

    numbers: torch.Tensor  # [size]


class NarrowTensor(torch.Tensor):
    storage_: _Storage

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, storage: _Storage, layout: torch.Tensor) -> "NarrowTensor":
        """`layout` gives the shape, the strides and the offset into the storage."""
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=torch.float32, device=torch.device("cpu")
        )
        tensor.storage_ = storage
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func.decompose(*args, **kwargs)  # in inference mode, torch has not decomposed the operator yet
        if result is not NotImplemented:
            return result
        if func is _aten.set_.source_Tensor and args[0] is args[1]:  # as when a parametrization is registered
            return args[0]
        if func._schema.is_mutable:
            _prepare_to_write(func, args, kwargs)
        elif func.is_view and func is not _aten.view.dtype:
            return _view(func, args, kwargs)
        elif func in _LOOKUPS:
            return func(held(args[0]), *args[1:], **kwargs).float()
        elif func in _COPIES and _are_held_alike(pytree.tree_leaves(args[0])):
            return as_fp32(func(*pytree.tree_map_only(cls, held, args), **kwargs))
        elif func is _aten.mm.default:
            return _product(*args)
        elif func is _aten.addmm.default and not kwargs:
            return _product(*args[1:]).add_(widened(args[0]))
        args, kwargs = pytree.tree_map_only(cls, widened, (args, kwargs))
        return func(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """torch's own would take the new shape, and leave the old numbers. This becomes the other tensor instead."""
        if value is self:
            return
        other = value.detach()
        if isinstance(self, torch.nn.Parameter):
            other = torch.nn.Parameter(other, self.requires_grad)
        vars(other).update({name: each for name, each in vars(self).items() if name != "storage_"})
        torch.utils.swap_tensors(self, other)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def numpy(self, *, force: bool = False) -> Any:
        return widened(self).numpy(force=force)

    def tolist(self) -> list[Any]:
        return widened(self).tolist()


def as_fp32(tensor: torch.Tensor) -> torch.Tensor:
    """A 16-bit matrix stays in its memory, which is never written to. Any other tensor is converted."""
    if tensor.dtype not in NARROW or tensor.ndim < 2:
        return tensor.float()
    return NarrowTensor(_Storage(tensor.detach().contiguous().view(-1)), torch.empty(tensor.shape, device="meta"))


def held(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the same values, in the same memory."""
    if not isinstance(tensor, NarrowTensor):
        return tensor
    numbers = tensor.storage_.numbers
    return numbers.as_strided(tensor.shape, tensor.stride(), numbers.storage_offset() + tensor.storage_offset())


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor with the same values and dtype."""
    return held(tensor).float() if isinstance(tensor, NarrowTensor) else tensor


def _view(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    layout = torch.empty(len(tensor.storage_.numbers), device="meta")
    layout = layout.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    views = func(layout, *rest, **kwargs)
    # A view is an inference tensor only if its base is one.
    with torch.inference_mode(tensor.is_inference()):
        return pytree.tree_map_only(torch.Tensor, lambda view: NarrowTensor(tensor.storage_, view), views)


def _prepare_to_write(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is None or not argument.alias_info.is_write:
            continue
        for tensor in pytree.tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name)):
            if not isinstance(tensor, NarrowTensor):
                continue
            if torch.Tag.inplace_view in func.tags:
                raise NotImplementedError(f"{func} changes the shape of a weight in place")
            tensor.storage_.numbers = tensor.storage_.numbers.float()


def _are_held_alike(tensors: list[torch.Tensor]) -> bool:
    return len({held(tensor).dtype for tensor in tensors}) == 1 and isinstance(tensors[0], NarrowTensor)


def _product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """[rows, inputs] times [inputs, outputs], with a strip of the outputs' weights widened at a time."""
    rows = widened(rows)
    if not isinstance(matrix, NarrowTensor):
        return rows @ matrix
    inputs, outputs = matrix.shape
    result = rows.new_empty(len(rows), outputs)
    width = max(_STRIP // max(inputs, 1), 64)
    stored = held(matrix)
    for start in range(0, outputs, width):
        strip = _widened_strip(stored[:, start : start + width])
        torch.mm(rows, strip, out=result[:, start : start + width])
    return result


def _widened_strip(strip: torch.Tensor) -> torch.Tensor:
    """Valid until the thread's next call. A new buffer for each product would leave gigabytes of gaps in the heap."""
    if not hasattr(_of_thread, "buffer") or len(_of_thread.buffer) < strip.numel():
        _of_thread.buffer = np.empty(strip.numel(), np.float32)
    numbers = torch.from_numpy(_of_thread.buffer[: strip.numel()])
    is_by_output = strip.stride(0) < strip.stride(1)
    return (numbers.view(strip.T.shape).T if is_by_output else numbers.view(strip.shape)).copy_(strip)
