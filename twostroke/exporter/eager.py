"""Runs a torch model as it is, to learn what it does and to record what it answers."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from twostroke.bundle.reference import Calls, Case, Reference, Tensors, relative_error
from twostroke.errors import TwostrokeError, UnsupportedModelError
from twostroke.exporter.banks.calls import is_bank
from twostroke.exporter.banks.widening import WidenWhenRead

M = TypeVar("M", bound=torch.nn.Module)
T = TypeVar("T")
Run = Callable[[Any, T], Tensors]  # from a model and one input to outputs by name
_NARROW = (torch.float16, torch.bfloat16)


def sharing_copy(model: M, dtype: torch.dtype | None = None) -> M:
    """A copy on the CPU with modules and a config of its own. It shares the weights that need no converting."""
    replacements: dict[int, object] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if tensor.is_meta:
            raise TwostrokeError(f"the model's {name} holds no data: it is offloaded. Export from the model's folder.")
        data = tensor.detach().to("cpu", dtype if dtype and tensor.is_floating_point() else tensor.dtype)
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
    selects = "logits_to_keep" in inspect.signature(model.forward).parameters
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
    twin = sharing_copy(model)
    # peft adapts a bare parameter by a parametrization, which goes wrong beside one of ours.
    adapters: list[Any] = [each for each in twin.modules() if type(each).__name__ == "ParamWrapper"]
    adapted = {id(each.get_param()) for each in adapters}
    for adapter in adapters:
        _widen_during_calls(adapter, adapter.get_param())
    for module in list(twin.modules()):
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.dtype not in _NARROW or id(tensor) in adapted:
                continue
            if name == "weight" and type(module).forward is torch.nn.Embedding.forward and module.max_norm is None:
                module.forward = partial(_widened_rows, tensor)
            if isinstance(tensor, torch.nn.Parameter):
                widen = WidenWhenRead() if is_bank(module) else _Widen()
                parametrize.register_parametrization(module, name, widen, unsafe=True)
            else:
                setattr(module, name, tensor.float())
    with torch.no_grad():
        yield twin


def _widened_rows(table: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    """An embedding's forward, which spares widening the whole table. A model may still read that as `weight`."""
    return torch.nn.functional.embedding(input, table).float()


def _widen_during_calls(module: torch.nn.Module, weight: torch.Tensor) -> None:
    stored = weight.data

    def widen(*_: object) -> None:
        weight.data = stored.float()

    def restore(*_: object) -> None:
        weight.data = stored

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore)


def first_tensor(value: object) -> torch.Tensor | None:
    """A module's main input or output."""
    while isinstance(value, tuple | list | dict) and value:
        value = next(iter(value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, torch.Tensor) else None


def record_reference(model: PreTrainedModel, cases: list[Case]) -> Reference:
    exact, native = _both_precisions(model, model.dtype, run_case, cases)
    rows = (row for a, b in zip(native, exact, strict=True) for row in zip(a["logits"], b["logits"], strict=True))
    return Reference(
        cases, [each["logits"] for each in exact], np.array([relative_error(*r) for r in rows], np.float32)
    )


def record_calls(model: torch.nn.Module, dtype: torch.dtype, run: Run[Tensors], inputs: list[Tensors]) -> Calls:
    exact, native = _both_precisions(model, dtype, run, inputs)
    pairs = [(a[name], b[name]) for a, b in zip(native, exact, strict=True) for name in b if b[name].dtype.kind == "f"]
    return Calls(inputs, exact, np.array([relative_error(*pair) for pair in pairs] or [0], np.float32))


def _both_precisions(
    model: torch.nn.Module, dtype: torch.dtype, run: Run[T], inputs: Sequence[T]
) -> tuple[list[Tensors], list[Tensors]]:
    """The outputs when it computes in fp32, and when in its own dtype."""
    with computing_in_fp32(model) as twin:
        if dtype == torch.float16:
            _refuse_overflow(twin)
        exact = [run(twin, each) for each in inputs]
        native = [run(model, each) for each in inputs] if dtype in _NARROW else exact
    for name, tensor in (item for outputs in (*exact, *native) for item in outputs.items()):
        if not (tensor < np.inf).all():
            advice = ", so it needs bf16 or fp32 in place of fp16" * (dtype == torch.float16)
            raise UnsupportedModelError(f"it gives NaN or infinite {name} in torch{advice}")
    return exact, native


def _refuse_overflow(twin: torch.nn.Module) -> None:
    def watch(name: str) -> Callable[..., None]:
        def check(_module: object, _inputs: object, output: object) -> None:
            if (tensor := first_tensor(output)) is not None and tensor.is_floating_point() and tensor.numel():
                # A mask's values are far beyond any activation's.
                largest = float(tensor.abs().nan_to_num(0, 0).where(tensor > -1e8, 0).max())
                if largest > torch.finfo(torch.float16).max:
                    raise UnsupportedModelError(
                        f"{name} gives values up to {largest:,.0f}, which overflow fp16: it needs bf16 or fp32"
                    )

        return check

    for name, module in twin.named_modules():
        if "parametrizations" not in name:
            module.register_forward_hook(watch(name or "the model"))


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()
