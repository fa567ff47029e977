"""Takes the weights that are held in 16 bits past torch's tracer, which needs plain tensors and reads none of them."""

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from twostroke.exporter.narrow import NarrowTensor, held, widened

_STANDS_FOR = "twostroke_stands_for"


def hide_narrow_weights(model: torch.nn.Module) -> None:
    """A placeholder takes no memory. It is NaN, so a graph that kept one could never pass the check."""
    placeholders: dict[torch.Tensor, torch.nn.Parameter] = {}  # tied weights share one
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            if not isinstance(weight, NarrowTensor):
                continue
            if weight not in placeholders:
                nan = torch.tensor(torch.nan, dtype=torch.float32)
                placeholders[weight] = torch.nn.Parameter(nan.expand(weight.shape), False)
                setattr(placeholders[weight], _STANDS_FOR, held(weight))
            setattr(module, name, placeholders[weight])
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if isinstance(buffer, NarrowTensor):  # the optimizer may compute with a buffer's values
                setattr(module, name, widened(buffer))


def narrow_weights(program: torch.export.ExportedProgram) -> dict[str, ir.TensorProtocol]:
    """What each placeholder stands for, by the name of its initializer."""
    return {
        name: TorchTensor(getattr(weight, _STANDS_FOR), name=name)
        for name, weight in program.state_dict.items()
        if hasattr(weight, _STANDS_FOR)
    }
