"""Runs a torch model as it is, to learn what it does and to record what it answers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from transformers import PreTrainedModel

from twostroke.bundle.reference import Calls, Case, Reference, Tensors, relative_error
from twostroke.errors import TwostrokeError, UnsupportedModelError
from twostroke.exporter.loading.kinds import takes
from twostroke.exporter.narrow import NARROW, as_fp32
from twostroke.exporter.pace import paced
from twostroke.progress import SILENT, Progress, cost_of_call, cost_of_pass

M = TypeVar("M", bound=torch.nn.Module)
T = TypeVar("T")
Run = Callable[[Any, T], Tensors]  # from a model and one input to outputs by name


def sharing_copy(model: M, dtype: torch.dtype | None = None) -> M:
    """A copy on the CPU with modules and a config of its own. It shares the weights that need no converting."""
    return _converted_copy(model, lambda tensor: tensor.to(dtype or tensor.dtype))


def fp32_copy(model: M) -> M:
    """As `sharing_copy` to fp32, but it shares the 16-bit matrices too."""
    return _converted_copy(model, as_fp32)


def _converted_copy(model: M, convert: Callable[[torch.Tensor], torch.Tensor]) -> M:
    replacements: dict[int, object] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.is_meta:
            raise TwostrokeError(f"the model's {name} holds no data: it is offloaded. Export from the model's folder.")
        data = tensor.detach().cpu()
        if data.is_floating_point():
            data = convert(data)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        replacements[id(tensor)] = torch.nn.Parameter(data, requires_grad=False) if is_parameter else data
    for module in model.modules():  # deepcopy refuses a tensor that was computed from a parameter, as weight_norm's is
        replacements |= {id(each): each.detach().cpu() for each in _computed_tensors(vars(module))}
    return copy.deepcopy(model, replacements).cpu()


def _computed_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and not value.is_leaf:
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _computed_tensors(each)


def logits_of(
    model: PreTrainedModel, token_ids: torch.Tensor, positions: torch.Tensor | None, rows: torch.Tensor, **extra: object
) -> torch.Tensor:
    """The [rows, vocab] logits of one sequence of [tokens], without a cache."""
    inputs = {"input_ids": token_ids[None].long(), "use_cache": False, "return_dict": True, **extra}
    if positions is not None:
        inputs["position_ids"] = positions[None].long()
    selects = takes(model, "logits_to_keep")
    logits: torch.Tensor = model(**inputs, logits_to_keep=rows).logits if selects else model(**inputs).logits[:, rows]
    return logits.squeeze(0).float()


def run_case(model: PreTrainedModel, case: Case) -> Tensors:
    token_ids, positions, rows = map(torch.tensor, (case.token_ids, case.position_ids, case.logit_indices))
    # Without a mask, transformers reads a jump in the positions as the start of another sequence.
    mask = torch.ones(1, len(token_ids), dtype=torch.long)
    has_jumps = positions.tolist() != list(range(len(positions)))
    given = positions if has_jumps else None  # the model numbers an ordinary sequence in its own way
    return {"logits": logits_of(model, token_ids, given, rows.long(), attention_mask=mask).numpy()}


@contextmanager
def computing_in_fp32(model: M) -> Iterator[M]:
    """A twin that widens each 16-bit weight as it is read, so that the model is never held in fp32 as a whole."""
    twin = _converted_copy(model, lambda tensor: as_fp32(tensor) if tensor.dtype in NARROW else tensor)
    for module in twin.modules():
        for name, buffer in module.named_buffers(recurse=False):  # those that are not saved are still narrow
            if buffer.dtype in NARROW:
                setattr(module, name, buffer.float())
    with torch.no_grad():
        yield twin


def first_tensor(value: object) -> torch.Tensor | None:
    """A module's main input or output."""
    while isinstance(value, tuple | list | dict) and value:
        value = next(iter(value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, torch.Tensor) else None


def record_reference(model: PreTrainedModel, cases: list[Case], progress: Progress = SILENT) -> Reference:
    costs = [cost_of_pass(len(case.token_ids)) for case in cases]
    exact, native = _both_precisions(model, model.dtype, run_case, cases, costs, progress)
    logits = [each["logits"] for each in exact]
    errors = []
    for rounded, expected in zip(native, logits, strict=True):
        errors += list(map(relative_error, rounded["logits"], expected))  # row by row
    return Reference(cases, logits, np.array(errors, np.float32))


def record_calls(
    model: torch.nn.Module, dtype: torch.dtype, run: Run[Tensors], inputs: list[Tensors], progress: Progress = SILENT
) -> Calls:
    costs = [cost_of_call(feed) for feed in inputs]
    exact, native = _both_precisions(model, dtype, run, inputs, costs, progress)
    errors = []
    for rounded, expected in zip(native, exact, strict=True):
        errors += [relative_error(rounded[name], each) for name, each in expected.items() if each.dtype.kind == "f"]
    return Calls(inputs, exact, np.array(errors or [0], np.float32))


def _both_precisions(
    model: torch.nn.Module, dtype: torch.dtype, run: Run[T], inputs: Sequence[T], costs: list[int], progress: Progress
) -> tuple[list[Tensors], list[Tensors]]:
    """The outputs when it computes in fp32, and when in its own dtype."""
    total = sum(costs) * (2 if dtype in NARROW else 1)
    with computing_in_fp32(model) as twin, progress.stage("recording torch's outputs", total) as advance:

        def run_all(runner: torch.nn.Module) -> list[Tensors]:
            outputs = []
            for each, cost in zip(inputs, costs, strict=True):
                with paced(runner, advance, cost):
                    outputs.append(run(runner, each))
            return outputs

        if dtype == torch.float16:
            for name, module in twin.named_modules():
                module.register_forward_hook(partial(_refuse_overflow, name or "the model"))
        exact = run_all(twin)
        native = run_all(model) if dtype in NARROW else exact
    for outputs in *exact, *native:
        _refuse_nan_or_infinity(outputs, dtype)
    return exact, native


def _refuse_nan_or_infinity(outputs: Tensors, dtype: torch.dtype) -> None:
    """Minus infinity only masks."""
    advice = ", so it needs bf16 or fp32 in place of fp16" if dtype == torch.float16 else ""
    for name, tensor in outputs.items():
        if not (tensor < np.inf).all():
            raise UnsupportedModelError(f"it gives NaN or infinite {name} in torch{advice}")


def _refuse_overflow(name: str, _module: object, _inputs: object, output: object) -> None:
    """A forward hook, for a model that computes in fp32 and is meant for fp16."""
    tensor = first_tensor(output)
    if tensor is None or not tensor.is_floating_point() or not tensor.numel():
        return
    is_activation = tensor > -1e8  # a mask's values are far below any activation's
    largest = float(tensor.abs().nan_to_num(0, 0).where(is_activation, 0).max())
    if largest > torch.finfo(torch.float16).max:
        raise UnsupportedModelError(
            f"{name} gives values up to {largest:,.0f}, which overflow fp16: it needs bf16 or fp32"
        )
