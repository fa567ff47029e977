"""Loads what transformers' save_pretrained wrote, with no code but transformers' own."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from twostroke.errors import TwostrokeError, UnsupportedModelError, some_of
from twostroke.exporter.heads import check_unloaded
from twostroke.exporter.loading.compiled import SAVED_NAMES
from twostroke.exporter.loading.files import check_is_not_gguf, reading
from twostroke.exporter.loading.kinds import auto_class, check_saved_kind, not_for_text
from twostroke.exporter.loading.lean import loading_leanly
from twostroke.exporter.loading.own_code import check_model_class
from twostroke.exporter.loading.quantized import ask_to_dequantize, without_scales
from twostroke.exporter.sentence_files import read_sentence_files
from twostroke.progress import Progress


def read_config(name: str, subfolder: str) -> PreTrainedConfig:
    folder = Path(name, subfolder)
    if Path(name).is_dir() and not (folder / "config.json").is_file():
        check_is_not_gguf(sorted(folder.glob("*")))
        raise TwostrokeError(f"{folder} has no config.json. Give a folder that transformers' save_pretrained wrote.")
    with reading(name):
        saved, _ = PreTrainedConfig.get_config_dict(name, subfolder=subfolder)
    if "pretrained_cfg" in saved:  # timm's format, whose config does not load without timm
        raise not_for_text(name)
    with reading(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, subfolder=subfolder, trust_remote_code=False)
    return config


def read_model(name: str, dtype: torch.dtype, progress: Progress | None, headless: bool) -> PreTrainedModel:
    files = read_sentence_files(name)
    config = read_config(name, files.subfolder)
    check_saved_kind(config)
    auto = auto_class(config, headless)
    generates = auto in (AutoModelForCausalLM, AutoModelForImageTextToText) and not files.logit_score
    check_model_class(name, config, auto.__name__, generates, progress)
    leaves_any_head_out = headless and files.pooling is None  # parity does, for a bundle of a model's body
    model, absent = read_weights(name, files.subfolder, config, auto, dtype, progress, not leaves_any_head_out)
    if auto is AutoModel:  # without a head, nothing reads the pooler
        absent = [key for key in absent if not key.startswith("pooler")]
    if absent:
        raise UnsupportedModelError(
            f"the checkpoint lacks {len(absent)} of the model's tensors, or has them in another shape than config.json "
            f"gives: {some_of(absent)}. They would be random. Save the model again."
        )
    return model


def read_weights(
    name: str,
    subfolder: str,
    config: PreTrainedConfig,
    kind: Any,
    dtype: torch.dtype,
    progress: Progress | None,
    refuse_heads: bool,
) -> tuple[PreTrainedModel, list[str]]:
    """The model as that class, and the names of the tensors that are still random."""
    ask_to_dequantize(config, name, subfolder, progress)
    is_quantized = bool(getattr(config, "quantization_config", None))  # transformers dequantizes by the stored dtypes
    with reading(name), loading_leanly(in_fp32=dtype == torch.float32 and not is_quantized):
        model, report = kind.from_pretrained(
            name,
            subfolder=subfolder,
            config=config,
            dtype=dtype,
            # Any other implementation, and any kernel, may be code that transformers fetches from the hub.
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
            trust_remote_code=False,
            weights_only=True,
            key_mapping=SAVED_NAMES,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    unused = without_scales(check_unloaded(model, report["unexpected_keys"], refuse_heads))
    absent = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if progress and unused:
        progress.warn(f"config.json has no place for {len(unused)} of the checkpoint's tensors, such as {unused[0]}")
    return model, absent
