"""Reads the files that sentence-transformers saves beside a model. A setting that we do not follow is refused."""

import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

import msgspec
from transformers.utils.hub import cached_file

from twostroke.bundle.manifest import Count, Pooling
from twostroke.errors import TwostrokeError, UnsupportedModelError, summary

Kind = Literal["SentenceTransformer", "CrossEncoder"]
T = TypeVar("T")

STOCK_PROMPTS = {"query": "", "document": ""}  # every SentenceTransformer has these names

_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [  # the first that holds anything counts
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_POOLING_FLAGS = {  # how older files name the modes, in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TASKS = {  # the Transformer module's task, the model's output that it takes, and the name that it gives it
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}
# sentence-transformers replaces these with its caller's.
_HUB_ARGUMENTS = {"trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only"}
# These change how a model computes, and not what.
_IDLE_MODEL_ARGUMENTS = {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "use_cache"}
_TOKENIZER_ARGUMENTS = {
    *("model_max_length", "truncation_side", "padding_side", "model_input_names", "use_fast", "legacy"),
    *("do_lower_case", "strip_accents", "keep_accents", "tokenize_chinese_chars", "add_prefix_space", "trim_offsets"),
    *("add_bos_token", "add_eos_token", "split_special_tokens", "clean_up_tokenization_spaces", "fix_mistral_regex"),
    *("bos_token", "eos_token", "cls_token", "sep_token", "unk_token", "pad_token", "mask_token"),
}


@dataclass(frozen=True)
class SentenceFiles:
    """What the files say. The defaults are those of a model that has none."""

    kind: Kind | None = None
    subfolder: str = ""  # of the transformers model and its tokenizer
    length: int | None = None  # None: the tokenizer's
    saved_tokenizer: dict[str, Any] = field(default_factory=dict)  # its tokenizer_config.json
    lowercase: bool = False
    tokenizer_arguments: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pooling: Pooling | None = None
    include_prompt: bool = True
    activation: str | None = None  # a class's name, which is never imported
    unknown_because: str | None = None  # set if the model may have settings that are not here


class UnreachableFilesError(TwostrokeError):
    """The hub did not say whether the model has such files."""


class _Module(msgspec.Struct):
    type: str
    path: str


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class _Transformer(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool | None = None
    processor_kwargs: dict[str, Any] = {}
    model_kwargs: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None


def saved_kind(name: str) -> str | None:
    """The sentence-transformers class that saved the model, if one did."""
    if _File(name, "modules.json").content is None:
        return None
    return str(_File(name, _MODEL_FILE).settings().get("model_type", "SentenceTransformer"))


def read_sentence_files(name: str) -> SentenceFiles:
    """Takes a folder or a hub id."""
    saved_as = saved_kind(name)
    if saved_as is None:
        return SentenceFiles()
    if saved_as not in _TASKS:
        raise UnsupportedModelError(
            f"{name} is a {saved_as} of sentence-transformers. Only a SentenceTransformer or a CrossEncoder exports."
        )
    kind: Kind = "CrossEncoder" if saved_as == "CrossEncoder" else "SentenceTransformer"
    first, *later = _read_modules(name, kind)
    if kind == "SentenceTransformer" and not later:
        return SentenceFiles(subfolder=first, unknown_because="its modules.json has no Pooling module")

    model = _read_model(_File(name, _MODEL_FILE), kind)
    transformer = _read_transformer(name, first, kind)
    pooling = None
    include_prompt = True
    if later:
        pooling, include_prompt = _read_pooling(name, later, model.truncate_dim)
    return SentenceFiles(
        kind=kind,
        subfolder=first,
        length=transformer.max_seq_length,
        saved_tokenizer=_File(name, first, "tokenizer_config.json").settings(),
        lowercase=bool(transformer.do_lower_case),
        tokenizer_arguments=transformer.processor_kwargs,
        prompts={key: text or "" for key, text in model.prompts.items()},
        default_prompt_name=model.default_prompt_name,
        pooling=pooling,
        include_prompt=include_prompt,
        activation=model.activation_fn,
    )


def _read_modules(name: str, kind: Kind) -> list[str]:
    """The folders of the Transformer module, then of Pooling and Normalize if there are such."""
    file = _File(name, "modules.json")
    modules = file.convert(file.content, list[_Module])
    classes = []
    for module in modules:
        is_stock = module.type.startswith("sentence_transformers.")
        classes.append(module.type.rpartition(".")[2] if is_stock else module.type)
        if PurePosixPath(module.path).is_absolute() or ".." in PurePosixPath(module.path).parts:
            raise file.damaged(f"the path {module.path} leads out of the model's folder")
    supported = ["Transformer"] if kind == "CrossEncoder" else ["Transformer", "Pooling", "Normalize"]
    if not classes or classes != supported[: len(classes)]:
        raise UnsupportedModelError(
            f"{name} has the sentence-transformers modules {', '.join(classes) or '(none)'}, and a {kind} exports "
            f"only with {', '.join(supported)}, in that order. Wrap it in a torch module for export_module."
        )
    return [module.path for module in modules]


def _read_model(file: "_File", kind: Kind) -> _Model:
    settings = file.settings()
    idle = {"__version__", "requirements", "model_type", "similarity_fn_name", "keep_in_fp32_modules"}
    file.allow_only(settings, {*idle, *_Model.__struct_fields__})
    model = file.convert(settings, _Model)
    if kind == "SentenceTransformer":
        model.prompts = {**STOCK_PROMPTS, **model.prompts}
    if model.default_prompt_name is not None and model.default_prompt_name not in model.prompts:
        raise file.damaged(f"default_prompt_name is {model.default_prompt_name!r}, which is not among its prompts")
    return model


def _read_transformer(name: str, folder: str, kind: Kind) -> _Transformer:
    """With the length that counts in max_seq_length, wherever it was saved."""
    for file_name in _TRANSFORMER_FILES:
        file = _File(name, folder, file_name)
        if file.content:
            break
    settings = file.settings()
    for old, new in ("tokenizer_args", "processor"), ("model_args", "model"), ("config_args", "config"):
        if old in settings:
            settings[f"{new}_kwargs"] = settings.pop(old)
    task, output, output_name = _TASKS[kind]
    settings.setdefault("transformer_task", "feature-extraction")
    file.allow_only(
        settings,
        {"unpad_inputs", "backend", *_Transformer.__struct_fields__},
        transformer_task=[task],
        modality_config=[{"text": {"method": "forward", "method_output_name": output}}],
        module_output_name=[output_name],
        **{key: [None] for key in ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path")},
    )
    transformer = file.convert(settings, _Transformer)
    file.allow_only(transformer.model_kwargs, _HUB_ARGUMENTS | _IDLE_MODEL_ARGUMENTS, "the model argument ")
    file.allow_only(transformer.config_kwargs, _HUB_ARGUMENTS | _IDLE_MODEL_ARGUMENTS, "the config argument ")
    file.allow_only(transformer.processor_kwargs, _HUB_ARGUMENTS | _TOKENIZER_ARGUMENTS, "the tokenizer argument ")
    arguments = {key: value for key, value in transformer.processor_kwargs.items() if key not in _HUB_ARGUMENTS}

    groups = transformer.processing_kwargs or {}
    file.allow_only(groups, {"text", "common"}, "processing_kwargs' ", audio=[{}], image=[{}], video=[{}])
    call = groups.get("text", {}) | groups.get("common", {})
    usual: dict[str, list[Any]] = {"truncation": [True, "longest_first"], "padding": [True, "longest", "max_length"]}
    file.allow_only(call, {"max_length"}, "processing_kwargs' ", **usual)

    length = arguments.pop("model_max_length", transformer.max_seq_length)
    if call.get("max_length") is not None:
        length = call["max_length"]
    return file.convert(settings | {"max_seq_length": length, "processor_kwargs": arguments}, _Transformer)


def _read_pooling(name: str, folders: list[str], width: int | None) -> tuple[Pooling, bool]:
    """From the folders of Pooling and Normalize. Also whether the prompt's tokens are pooled."""
    for folder in folders[1:]:
        file = _File(name, folder, "config.json")
        vector = "sentence_embedding"
        file.allow_only(file.settings(), set(), module_input_name=[vector], module_output_name=[vector, None])
    file = _File(name, folders[0], "config.json")
    settings = file.settings()
    if not settings:
        raise file.damaged("it is missing or empty")
    known = {"embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *_POOLING_FLAGS}
    file.allow_only(settings, known)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    modes = settings.get("pooling_mode") or flagged or "mean"
    fields = {"modes": [modes] if isinstance(modes, str) else modes, "normalize": len(folders) > 1, "width": width}
    return file.convert(fields, Pooling), bool(settings.get("include_prompt", True))


class _File:
    """One JSON file. Its content is None if the model lacks it."""

    def __init__(self, model: str, *path: str) -> None:
        relative = str(PurePosixPath(*path))
        self._name = f"{relative} of {model}"
        try:
            found = cached_file(model, relative, _raise_exceptions_for_missing_entries=False)
        except OSError as error:
            raise UnreachableFilesError(f"cannot load {model}: {summary(error)}.") from error
        try:
            self.content: Any = json.loads(Path(found).read_text(encoding="utf-8-sig")) if found else None
        except (OSError, ValueError) as error:
            raise self.damaged(summary(error)) from error

    def settings(self) -> dict[str, Any]:
        return self.convert(self.content or {}, dict[str, Any])

    def convert(self, value: object, shape: type[T]) -> T:
        try:
            return msgspec.convert(value, shape)
        except msgspec.ValidationError as error:
            raise self.damaged(summary(error)) from error

    def allow_only(self, settings: dict[str, Any], free: set[str], noun: str = "", /, **fixed: list[Any]) -> None:
        """The settings that are `free` may have any value, and those that are `fixed` one of the listed ones."""
        for key, value in settings.items():
            if key not in free and value not in fixed.get(key, []):
                raise UnsupportedModelError(
                    f"{self._name} sets {noun}{key} to {value!r:.200}, which is not supported. "
                    "If the model can do without it, export a copy that lacks the setting."
                )

    def damaged(self, cause: str) -> TwostrokeError:
        return TwostrokeError(f"cannot read {self._name}: {cause}. Repair it, or save the model again.")
