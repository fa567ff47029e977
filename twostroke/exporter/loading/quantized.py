"""Has transformers dequantize a checkpoint as it loads, and refuses those that it would read wrongly.

The reference is recorded from the loaded model, so no later check could find a weight that was loaded wrongly.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from transformers import PreTrainedConfig

from twostroke.errors import UnsupportedModelError, require_package, some_of
from twostroke.exporter.loading.files import find_file, read_settings, reading
from twostroke.progress import Progress

_PACKAGES = {"fp8": "accelerate", "mxfp8": "accelerate", "compressed-tensors": "compressed-tensors", "mxfp4": None}
_WAY_OUT = (
    "Export the unquantized checkpoint that it was made from, with --quantize if it should be small. "
    "For an adapter, name that checkpoint with --base (base=)."
)
_ROUNDED_DTYPES = ("F8_E4M3", "F8_E5M2", "I8", "U8", "I32")
_WEIGHT_SCALE = re.compile(r"(weight|proj)_(scale|global_scale|zero_point|g_idx)|scale_inv$")
_ACTIVATION_SCALE = re.compile(r"[._](input|output|activation|[qkv])_(global_scale|scale|zero_point)$")


class _Stored(NamedTuple):
    dtype: str  # in safetensors' spelling
    shape: list[int]


def check_is_dequantized(config: PreTrainedConfig) -> None:
    """For a model in memory."""
    if getattr(config, "quantization_config", None):
        raise UnsupportedModelError(
            "the model is quantized in memory. Export from its folder or hub id instead. If it has an adapter, save "
            "that, and export the adapter's folder."
        )


def ask_to_dequantize(config: PreTrainedConfig, name: str, subfolder: str, progress: Progress | None) -> None:
    """Changes the config, if it is a quantized checkpoint's."""
    text_config = config.get_text_config(decoder=True)
    settings = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    if not settings:
        return
    method = _method(settings)
    if method not in _PACKAGES:
        raise UnsupportedModelError(
            f"{name} is quantized with {method}, and only FP8, compressed-tensors and MXFP4 can be read. {_WAY_OUT}"
        )
    package = _PACKAGES[method]
    if package:
        require_package(package, f"{name} is quantized with {method}")
    with reading(name):
        tensors = stored_tensors(name, subfolder)
        if method == "compressed-tensors":
            _check_compressed(settings, tensors)
        elif method != "mxfp4":
            _check_fp8(settings, tensors)
    if progress:
        progress(f"dequantizing its {method} weights. The bundle will round neither activations nor the KV cache")
    for each in config, text_config:  # transformers loads a text model from the second alone
        each.quantization_config = settings | {"dequantize": True}


def without_scales(unused: list[str]) -> list[str]:
    """Takes the tensors that a model had no place for. Those of activations are left out on purpose."""
    others = [key for key in unused if not _ACTIVATION_SCALE.search(key)]
    scales = [key for key in others if _WEIGHT_SCALE.search(key)]
    if scales:
        raise _unreadable(f"transformers does not apply {some_of(scales)}")
    return others


def _method(settings: Any) -> str:
    if not isinstance(settings, dict):
        return "an unnamed method"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return str(settings.get("quant_method", "an unnamed method"))


def stored_tensors(name: str, subfolder: str) -> dict[str, _Stored]:
    """From the files' headers."""
    shards = {"model.safetensors"}
    if not find_file(name, "model.safetensors", subfolder):
        index = find_file(name, "model.safetensors.index.json", subfolder)
        shards = set(read_settings(index)["weight_map"].values()) if index else shards
    tensors = {}
    for shard in sorted(shards):
        file = find_file(name, shard, subfolder)
        if file is None:
            raise _unreadable(f"{Path(name, subfolder, shard)} is missing")
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118 (it is not a dict)
                header = opened.get_slice(key)
                tensors[key] = _Stored(header.get_dtype(), header.get_shape())
    return tensors


def _rounded_layers(tensors: dict[str, _Stored]) -> list[str]:
    weights = [key for key in tensors if key.endswith((".weight", ".weight_packed"))]
    return [key.rpartition(".")[0] for key in weights if tensors[key].dtype in _ROUNDED_DTYPES]


def _check_fp8(settings: dict[str, Any], tensors: dict[str, _Stored]) -> None:
    block = settings.get("weight_block_size")
    for layer in _rounded_layers(tensors):
        names = [f"{layer}.{each}" for each in ("weight_scale_inv", "scale", "qscale_weight")]
        scale = next((tensors[each] for each in names if each in tensors), None)
        if scale is None:
            raise _unreadable(f"it has no {names[0]}")
        weight = tensors[f"{layer}.weight"]
        if not block or len(scale.shape) < 2 or weight.dtype == "I8":  # I8 holds pairs of FP4 values
            continue
        # transformers divides a weight evenly among its scales, whatever the block's size.
        for size, blocks, block_size in zip(weight.shape[-2:], scale.shape[-2:], block, strict=True):
            if blocks > 1 and size != blocks * block_size:
                raise _unreadable(f"{layer}.weight is {weight.shape}, which is no whole number of {block} blocks")


def _check_compressed(settings: dict[str, Any], tensors: dict[str, _Stored]) -> None:
    if settings.get("transform_config"):
        raise _unreadable("its weights are rotated (transform_config)")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _unreadable("its weights are stored sparse (sparsity_config)")
    schemes = [(group.get("weights"), group.get("format")) for group in (settings.get("config_groups") or {}).values()]
    if any(scheme != schemes[0] for scheme in schemes):
        raise _unreadable("its config_groups round weights in several ways, and transformers would apply one to all")
    if any(key.endswith(".weight_g_idx") for key in tensors):
        raise _unreadable("its columns are reordered (weight_g_idx)")

    rounding = (schemes[0][0] if schemes else None) or {}
    extras = []
    if not rounding.get("symmetric", True):
        extras.append("weight_zero_point")
    if rounding.get("strategy") == "tensor_group":
        extras.append("weight_global_scale")
    for layer in _rounded_layers(tensors):
        for needed in "weight_scale", *extras:
            if f"{layer}.{needed}" not in tensors:
                raise _unreadable(f"it has no {layer}.{needed}")
        if extras and re.search(r"experts\.\d+\.", layer):
            raise _unreadable(f"transformers does not apply {extras[0]} to experts")


def _unreadable(cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"the checkpoint is quantized, and cannot be dequantized: {cause}. {_WAY_OUT}")
