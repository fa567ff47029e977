"""A checkpoint of a known model type whose auto_map names classes of its own, which are never run.

Many language models keep an auto_map from before transformers had their class, and the stock class is right for them.
An embedder's own class often differs from the stock one, as by attention that looks both ways, and no check can tell.
"""

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from twostroke.errors import UnsupportedModelError
from twostroke.progress import Progress


def check_model_class(
    name: str, config: PreTrainedConfig, auto_name: str, generates: bool, progress: Progress | None
) -> None:
    """`auto_name` is that of the auto class which would load it."""
    own = _named_class(getattr(config, "auto_map", None), auto_name)
    if own is None:
        return
    cause = f"the auto_map of {name} replaces {auto_name} with {own}, and twostroke runs no code from a model"
    if not generates:
        raise UnsupportedModelError(
            f"{cause}. transformers' stock class may give other answers. If it is right for this model, load it "
            "yourself and pass the object to export_model, or remove auto_map from config.json."
        )
    if progress:
        progress.warn(f"{cause}. The bundle has the stock class, as transformers gives without trust_remote_code.")


def check_tokenizer_class(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig | None) -> None:
    """For one that was read from files, for a model that does not generate. `config` is the one saved with it."""
    saved = tokenizer.init_kwargs.get("auto_map")
    if isinstance(saved, list | tuple):  # the older form
        saved = {"AutoTokenizer": saved}
    for auto_map in saved, getattr(config, "auto_map", None):
        own = _named_class(auto_map, "AutoTokenizer")
        if own:
            raise UnsupportedModelError(
                f"the auto_map of {tokenizer.name_or_path} replaces AutoTokenizer with {own}, and twostroke runs no "
                "code from a model. transformers' stock class may give other tokens. If it is right for this model, "
                "load it yourself and pass the object as tokenizer=, or remove auto_map from the saved files."
            )


def _named_class(auto_map: object, auto_name: str) -> str | None:
    named = auto_map.get(auto_name) if isinstance(auto_map, dict) else None
    if isinstance(named, list | tuple):  # a tokenizer's slow class and its fast one
        named = next(filter(None, reversed(named)), None)
    return str(named) if named else None
