"""Runs a model a block at a time: no more than one block's activations are kept, and no more than one is on the GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from twostroke.exporter.narrow import held
from twostroke.exporter.quantize.device import CPU
from twostroke.host_memory import trim_heap


def run_by_blocks(blocks: list[torch.nn.Module], device: torch.device, on_call: Callable[[], None]) -> None:
    """From now on each block computes on `device`, and keeps only its inputs for a backward pass, which runs it again.

    What lies around the blocks, such as the embedding and the head, stays on the CPU.
    """
    for block in blocks:
        forward = block.forward if device == CPU else partial(_run_on, device, block, block.forward)
        block.forward = partial(_run_checkpointed, forward, on_call)


def multiply_in_bf16(blocks: list[torch.nn.Module]) -> None:
    """From now on, if the CPU has instructions for it, in the linear layers whose weights are stored in bf16.

    That is about three times as fast. It rounds their inputs and outputs as the model's own dtype does, which is
    fine for statistics, but not for a yardstick.
    """
    if not has_bf16_instructions():
        return
    for layer in (module for block in blocks for module in block.modules()):
        if type(layer) is torch.nn.Linear and held(layer.weight).dtype == torch.bfloat16:
            layer.forward = partial(_bf16_product, held(layer.weight), layer.bias)  # type: ignore[method-assign]


def has_bf16_instructions() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()


def _bf16_product(weight: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
    product = torch.nn.functional.linear(rows.bfloat16(), weight).float()
    return product if bias is None else product + bias


def _run_checkpointed(forward: Callable[..., Any], on_call: Callable[[], None], /, *args: Any, **kwargs: Any) -> Any:
    def run(*given: Any) -> Any:
        trim_heap()  # or the gaps that earlier blocks left would add up
        on_call()
        return forward(*given, **kwargs)

    if not torch.is_grad_enabled():
        return run(*args)
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def _run_on(
    device: torch.device, block: torch.nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with _weights_on(device, block):
        outputs = forward(*_moved(args, device), **{name: _moved(each, device) for name, each in kwargs.items()})
    return _moved(outputs, CPU)


def _moved(value: Any, device: torch.device) -> Any:
    """A list or a dict is passed as it is, since a block may write to it for a later one."""
    if type(value) is tuple:
        return tuple(_moved(each, device) for each in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


@contextmanager
def _weights_on(device: torch.device, block: torch.nn.Module) -> Iterator[None]:
    originals = [
        (module, name, tensor)
        for module in block.modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    ]
    try:
        for module, name, tensor in originals:
            moved = held(tensor).to(device).to(tensor.dtype)  # 16-bit weights travel as they are
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            setattr(module, name, torch.nn.Parameter(moved, requires_grad=False) if is_parameter else moved)
        yield
    finally:
        for module, name, tensor in originals:
            setattr(module, name, tensor)
