"""The config and the special tokens that a saved adapter was trained with. peft itself saves neither."""

from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel

from twostroke.bundle import names
from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.exporter.loading.adapter_files import WRONG_BASE, SavedAdapter
from twostroke.exporter.loading.checkpoint import read_config
from twostroke.exporter.loading.files import find_file, has_vocabulary, read_settings, reading
from twostroke.exporter.loading.kinds import head_of

# These describe the base's files, and not what the model computes.
_OF_THE_FILES = ("architectures", "auto_map", "dtype", "quantization_config", "transformers_weights", "_name_or_path")
# Training changes these in a model that is already built, and so does loading.
_SET_AFTER_LOADING = ("vocab_size", "pad_token_id")


def saved_config(adapter: SavedAdapter) -> PreTrainedConfig | None:
    return read_config(adapter.name, adapter.subfolder) if adapter.file("config.json") else None


def loading_config(adapter: SavedAdapter) -> PreTrainedConfig:
    """What to load the base's weights with: the adapter's config, or else the base's."""
    base = read_config(adapter.base, adapter.base_subfolder)
    config = saved_config(adapter)
    if config is None:
        return base
    if config.model_type != base.model_type:
        config = _as_text_part(config, adapter)
    built_later = ("num_hidden_layers",) if adapter.settings.get("layer_replication") else ()
    for own, bases in (config.get_text_config(), base.get_text_config()), (config, base):
        for name in *_OF_THE_FILES, *_SET_AFTER_LOADING, *built_later:
            if not hasattr(bases, name):
                vars(own).pop(name, None)
            elif not hasattr(own, name) or getattr(own, name) != getattr(bases, name):  # a few are read-only
                setattr(own, name, getattr(bases, name))
    return config


def _as_text_part(saved: PreTrainedConfig, adapter: SavedAdapter) -> PreTrainedConfig:
    """A multimodal base that was loaded for text alone saves only that part of its config."""
    whole = read_config(adapter.base, adapter.base_subfolder)
    text = whole.get_text_config()
    if text.model_type != saved.model_type:
        raise UnsupportedModelError(
            f"config.json of the adapter {adapter.name} is a {saved.model_type} model's, and its base {adapter.base} "
            f"is a {whole.model_type} model. {WRONG_BASE}"
        )
    part = next(name for name, value in vars(whole).items() if value is text)
    setattr(whole, part, saved)
    whole.id2label = saved.id2label
    return whole


def part_for(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    """A class for text alone takes only that part of a multimodal config."""
    text = config.get_text_config()
    if text is config or kind.config_class is not type(text):
        return config
    quantization = getattr(config, "quantization_config", None)
    if quantization:
        text.quantization_config = quantization
    return text


def added_rows(adapter: SavedAdapter, config: PreTrainedConfig) -> int:
    """How many more tokens the adapter's config has than `config`. It is negative if the embedding was cut."""
    saved = saved_config(adapter) or config
    trained, loaded = (getattr(each.get_text_config(), "vocab_size", 0) for each in (saved, config))
    return trained - loaded


def set_padding_token(model: PreTrainedModel, adapter: SavedAdapter) -> None:
    """A head on the last token skips it. Trainer sets the config's to the tokenizer's."""
    config = model.config.get_text_config()
    saved = saved_config(adapter)
    if saved:
        config.pad_token_id = getattr(saved.get_text_config(), "pad_token_id", None)
    elif head_of(type(model)) == "sequence":
        padding = _tokenizers_id(adapter, "pad_token", "config.json")
        if padding is not None:
            config.pad_token_id = padding


def set_generation_config(model: PreTrainedModel, adapter: SavedAdapter) -> None:
    """The adapter's own, or else the base's with the end tokens that training added, as Trainer adds them."""
    if not model.can_generate():
        return
    own = adapter.file(names.GENERATION_CONFIG)
    file = own or find_file(adapter.base, names.GENERATION_CONFIG, adapter.base_subfolder)
    if file:
        with reading(str(file)):
            model.generation_config = GenerationConfig.from_dict(read_settings(file))
    if own:
        return
    ends = _listed(model.generation_config.eos_token_id)
    trained = [*_listed(_tokenizers_id(adapter, "eos_token", names.GENERATION_CONFIG)), *_configs_new_ends(adapter)]
    added = [token for token in dict.fromkeys(trained) if token not in ends]
    if added:
        model.generation_config.eos_token_id = [*added, *ends]


def _configs_new_ends(adapter: SavedAdapter) -> list[int]:
    saved = saved_config(adapter)
    if saved is None:
        return []
    base = read_config(adapter.base, adapter.base_subfolder)
    trained, inherited = (_listed(getattr(each.get_text_config(), "eos_token_id", None)) for each in (saved, base))
    return [token for token in trained if token not in inherited]


def _tokenizers_id(adapter: SavedAdapter, token: str, other_file: str) -> int | None:
    """None unless the adapter has a tokenizer with that special token. `other_file` could give the id instead."""
    if not adapter.file("tokenizer_config.json"):
        return None

    def unreadable(cause: str) -> TwostrokeError:
        return TwostrokeError(
            f"cannot read {token} from the tokenizer of the adapter {adapter.name}: {cause}. Save the whole tokenizer "
            f"there, or the trained model's {other_file}."
        )

    try:
        tokenizer = AutoTokenizer.from_pretrained(adapter.name, subfolder=adapter.subfolder, trust_remote_code=False)
    except Exception as error:  # transformers passes on whatever its file readers raise
        raise unreadable(summary(error)) from error
    if not has_vocabulary(tokenizer):
        raise unreadable("it has no vocabulary")
    token_id: int | None = getattr(tokenizer, f"{token}_id")
    return token_id


def _listed(ids: Any) -> list[int]:
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)
