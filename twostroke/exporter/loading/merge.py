"""Merges the PEFT adapters that a model's forward would apply into its weights, one layer at a time and in fp32."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from twostroke.bundle.reference import relative_error
from twostroke.errors import UnsupportedModelError, summary
from twostroke.exporter.eager import computing_in_fp32, first_tensor
from twostroke.exporter.loading.adapter_files import check_mergeable
from twostroke.exporter.loading.kinds import readable_tokens

_LAYER_TOLERANCE = 1e-4  # of the scale of a layer's output

Call = tuple[tuple[Any, ...], dict[str, Any]]


def without_peft_wrapper(source: Any) -> Any:
    """The transformers model inside a PeftModel, which holds the adapter's layers."""
    peft = sys.modules.get("peft")  # none of its objects exists unless it is imported
    if peft is None or not isinstance(source, peft.PeftModel | peft.PeftMixedModel):
        return source
    _check_configs(source)
    return source.base_model.model


def has_adapters(model: torch.nn.Module) -> bool:
    return sys.modules.get("peft") is not None and any(_adapted_layers(model))


def settle_adapters(model: PreTrainedModel, dtype: torch.dtype | None) -> None:
    """Readies a private copy to be run unmerged. `dtype` is what it will be converted to, if anything."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    _check_configs(model)
    model.eval().requires_grad_(False)
    model.disable_input_require_grads()  # the hook that gradient checkpointing needs
    for module in model.modules():
        if isinstance(module, BaseTunerLayer) and module.disable_adapters and module.merged:
            for parameter in module.parameters():  # its forward would unmerge in the caller's own memory
                parameter.data = parameter.data.clone()
            module.unmerge()
        if isinstance(module, ModulesToSaveWrapper):  # trainers keep these in fp32, and rely on autocast
            module.modules_to_save.to(dtype or _dtype_of(module.original_module))


@torch.no_grad()
def merge_adapters(model: PreTrainedModel, dtype: torch.dtype | None) -> None:
    """Changes a settled private copy, and writes to none of its tensors. Merged weights are rounded to `dtype`."""
    from peft.utils import ModulesToSaveWrapper

    calls = _sample_calls(model)
    for name in [name for name, _ in _adapted_layers(model)]:
        layer = model.get_submodule(name)
        if isinstance(layer, ModulesToSaveWrapper):
            plain = _chosen_module(layer)
        else:
            tuned: Any = getattr(layer, "token_adapter", layer)
            stored = _dtype_of(tuned.get_base_layer())
            plain = _merged_layer(name, layer, calls.get(name)).to(dtype or stored)
        model.set_submodule(name, plain)
    vars(model).pop("peft_config", None)
    model._hf_peft_config_loaded = False


def _check_configs(model: Any) -> None:
    for config in getattr(model, "peft_config", {}).values():
        check_mergeable(vars(config))


def _adapted_layers(module: torch.nn.Module, path: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """The outermost ones."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield path + name, child
        else:
            yield from _adapted_layers(child, f"{path}{name}.")


def _dtype_of(module: torch.nn.Module) -> torch.dtype:
    return next((parameter.dtype for parameter in module.parameters()), torch.float32)


def _sample_calls(model: PreTrainedModel) -> dict[str, Call]:
    """What each adapted layer is given when the model reads a few tokens."""
    calls: dict[str, Call] = {}

    def record(name: str, _module: object, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        calls.setdefault(name, (arguments, named))

    with computing_in_fp32(model) as twin:
        for name, layer in _adapted_layers(twin):
            layer.register_forward_pre_hook(partial(record, name), with_kwargs=True)
        with suppress(Exception):  # the probe refuses a model that fails on token ids, and says why
            twin(input_ids=torch.linspace(3, readable_tokens(model) - 1, 8).long()[None])
    return calls


def _chosen_module(wrapper: Any) -> Any:
    """Of the copies that modules_to_save trains, the one that the wrapper's forward calls."""
    active = wrapper.active_adapters
    if wrapper.disable_adapters or not active or any(name not in wrapper.modules_to_save for name in active):
        return wrapper.original_module
    return wrapper.modules_to_save[active[0]]


def _merged_layer(name: str, layer: Any, call: Call | None) -> Any:
    """In fp32, in memory of its own. So a weight that was tied to another is tied no longer."""
    for module in layer.modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, key, torch.nn.Parameter(parameter.to(torch.float32, copy=True), requires_grad=False))
    layer.float()
    expected = _answer(layer, call)
    tuner = getattr(layer, "token_adapter", layer)
    is_pending = not tuner.disable_adapters and not tuner.merged
    try:
        if hasattr(tuner, "unload_and_optionally_merge_module"):
            plain = tuner.unload_and_optionally_merge_module(merge=is_pending, safe_merge=False, adapter_names=None)
        else:
            if is_pending:
                tuner.merge()
            plain = tuner.get_base_layer()
    except Exception as error:  # each method has errors of its own
        raise _unmergeable(name, summary(error)) from error
    found = _answer(plain, call)
    if expected is not None and found is not None:
        difference = relative_error(found.numpy(), expected.numpy())
        if difference > _LAYER_TOLERANCE:
            raise _unmergeable(name, f"merged, its output is off by {difference:.2g} of its scale")
    return plain


def _answer(layer: torch.nn.Module, call: Call | None) -> torch.Tensor | None:
    if call is None:
        return None
    arguments, named = call
    return first_tensor(layer(*arguments, **named))


def _unmergeable(name: str, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"peft cannot merge the adapter into {name}: {cause}. Fine-tune with plain LoRA, or run it with peft."
    )
