"""Recognises a saved PEFT adapter, and finds its base model. Nothing here needs peft."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils.hub import has_file

from twostroke.errors import TwostrokeError, UnsupportedModelError
from twostroke.exporter.loading.checkpoint import read_config
from twostroke.exporter.loading.files import find_file, folder_or_hub_id, read_settings, reading
from twostroke.exporter.sentence_files import read_sentence_files

# peft's methods that do nothing but change single layers' weights. Each is tested.
MERGEABLE = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "LN_TUNING", "TRAINABLE_TOKENS")

WRONG_BASE = "If it was trained on another base, name that with --base (base=)."

_CONFIG = "adapter_config.json"
_WHOLE_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
_UNMERGEABLE_SETTINGS = {
    "alora_invocation_tokens": "Activated LoRA, which acts only after certain tokens",
    "arrow_config": "Arrow, which chooses an adapter for each token",
}
# These initialisations change the base's weights by chance, data or a quantizer, so loading cannot do it again.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga", "loftq")


@dataclass(frozen=True)
class SavedAdapter:
    name: str  # a folder or a hub id, as is the base
    subfolder: str
    settings: dict[str, Any]  # adapter_config.json
    base: str
    base_subfolder: str

    def __str__(self) -> str:
        return self.name

    def file(self, name: str) -> Path | None:
        return find_file(self.name, name, self.subfolder)

    def has_tokenizer(self) -> bool:
        return any(map(self.file, _TOKENIZER_FILES))


def find_adapter(name: str, base: str | os.PathLike[str] | None) -> SavedAdapter | None:
    """`base` replaces the one that the adapter names."""
    subfolder = read_sentence_files(name).subfolder
    file = find_file(name, _CONFIG, subfolder)
    if file is None:
        return None
    _check_holds_no_model(name, subfolder)
    settings = read_settings(file)
    if not settings.get("peft_type"):
        raise TwostrokeError(f"{file} has no peft_type, so peft did not save it. Only peft's adapters can be read.")
    check_mergeable(settings)
    _check_init_repeats(name, settings)
    if settings.get("megatron_config"):  # peft would import the module that the file names
        raise UnsupportedModelError(f"{file} sets megatron_config, which loads code. Set it to null.")
    base_name = _named_base(name, settings) if base is None else folder_or_hub_id(base)
    base_subfolder = read_sentence_files(base_name).subfolder
    if find_file(base_name, _CONFIG, base_subfolder):
        raise UnsupportedModelError(
            f"the base {base_name} holds an adapter too. Merge that one with peft's merge_and_unload(), save the "
            "result, and name it with --base (base=)."
        )
    return SavedAdapter(name, subfolder, settings, base_name, base_subfolder)


def check_mergeable(settings: dict[str, Any]) -> None:
    """Takes an adapter's config."""
    method = getattr(settings["peft_type"], "value", settings["peft_type"])
    if method not in MERGEABLE:
        raise UnsupportedModelError(
            f"the adapter's method is {method}, and only {', '.join(MERGEABLE)} can be merged into the weights. "
            "If peft's merge_and_unload() takes it, export what that returns. Otherwise fine-tune with LoRA."
        )
    for setting, variant in _UNMERGEABLE_SETTINGS.items():
        if settings.get(setting):
            raise UnsupportedModelError(
                f"the adapter is {variant} ({setting}), so it cannot be merged into the weights. "
                "Fine-tune with plain LoRA, or run it with peft."
            )


def _check_init_repeats(name: str, settings: dict[str, Any]) -> None:
    init = str(settings.get("init_lora_weights"))
    if not init.lower().startswith(_UNREPEATABLE_INITS):
        return
    way_out = "Save it as plain LoRA, with path_initial_model_for_weight_conversion in peft's save_pretrained."
    if init == "loftq":  # which peft cannot convert
        way_out = "Name the base that LoftQ left with --base (base=), and set init_lora_weights to true."
    raise UnsupportedModelError(
        f"the adapter {name} has init_lora_weights={init!r}, which changed the base's weights in a way that loading "
        f"cannot repeat. {way_out} Or export the trained model from memory."
    )


def _check_holds_no_model(name: str, subfolder: str) -> None:
    """transformers would apply the adapter to those weights, which is twice if they are the merged ones."""
    if find_file(name, "config.json", subfolder) is None:
        return
    with reading(name):
        has_weights = any(has_file(name, str(Path(subfolder, file))) for file in _WHOLE_WEIGHTS)
    if has_weights:
        raise TwostrokeError(
            f"{name} holds both a whole model and an adapter, which may be merged into it already. Put them in two "
            "folders. Then export the model's, or the adapter's with the model's as --base (base=)."
        )


def _named_base(name: str, settings: dict[str, Any]) -> str:
    way_out = "Name the base model's folder or hub id with --base (base=)."
    named = settings.get("base_model_name_or_path")
    if not named or not isinstance(named, str):
        raise TwostrokeError(f"the adapter {name} does not name its base model. {way_out}")
    try:
        base = folder_or_hub_id(named)
        if settings.get("revision") and not Path(base).is_dir():
            base = _download(base, settings["revision"])
        if not find_file(base, _CONFIG):
            read_config(base, read_sentence_files(base).subfolder)
    except UnsupportedModelError:
        raise
    except TwostrokeError as error:
        cause = str(error).partition(". Give ")[0].rstrip(".")
        raise TwostrokeError(f"the adapter {name} needs its base model, but {cause}. {way_out}") from error
    return base


def _download(hub_id: str, revision: str) -> str:
    """The folder of that revision, so that its weights, tokenizer and settings all come from it."""
    with reading(f"{hub_id} at revision {revision}"):
        patterns = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
        folder = snapshot_download(hub_id, revision=revision, allow_patterns=patterns)
        if not any(Path(folder).rglob("*.safetensors")):
            snapshot_download(hub_id, revision=revision, allow_patterns=["*pytorch_model*.bin"])
    return str(folder)
