"""Reads the files that sentence-transformers saves beside a model. A setting that we do not follow is refused."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import msgspec

from twostroke.bundle.manifest import Count, Pooling
from twostroke.bundle.reference import Tensors
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.sentence_modules import (
    CAUSAL_LOGITS,
    SCORES,
    SENTENCE_EMBEDDING,
    TOKEN_EMBEDDINGS,
    LogitScore,
    list_modules,
    read_modules,
)
from twostroke.exporter.settings_file import SettingsFile

Kind = Literal["SentenceTransformer", "CrossEncoder"]

STOCK_PROMPTS = {"query": "", "document": ""}  # every SentenceTransformer has these names

_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [  # the first that holds anything counts
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_TASKS = {  # the Transformer module's task: the model's output that it takes, and the name that it gives it
    "feature-extraction": ("last_hidden_state", TOKEN_EMBEDDINGS),
    "sequence-classification": ("logits", SCORES),
    "text-generation": ("logits", CAUSAL_LOGITS),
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
    "chat_template",
}
_CALL_ARGUMENTS = ("padding", "truncation", "max_length", "return_tensors")  # of the tokenizer, wherever they are saved


@dataclass(frozen=True)
class SavedChat:
    """How inputs go through the chat template. The defaults are those of a model that has a template and no files."""

    message_format: Literal["flat", "structured", "auto"] = "auto"
    arguments: dict[str, Any] = field(default_factory=dict)  # apply_chat_template's
    keeps_suffix: bool = True


@dataclass(frozen=True)
class SentenceFiles:
    """What the files say. The defaults are those of a model that has none."""

    kind: Kind | None = None
    subfolder: str = ""  # of the transformers model and its tokenizer
    length: int | None = None  # None: the tokenizer's
    saved_tokenizer: dict[str, Any] = field(default_factory=dict)  # its tokenizer_config.json
    lowercase: bool = False
    tokenizer_arguments: dict[str, Any] = field(default_factory=dict)
    pads_to_length: bool = False  # even a text that is alone
    chat: SavedChat | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    pooling: Pooling | None = None
    pooling_weights: Tensors = field(default_factory=dict)
    include_prompt: bool = True
    logit_score: LogitScore | None = None
    activation: str | None = None  # a class's name, which is never imported
    unknown_because: str | None = None  # set if the model may have settings that are not here


class _Model(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class _Transformer(msgspec.Struct):
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] | None = None
    max_seq_length: Count | None = None
    do_lower_case: bool | None = None
    processor_kwargs: dict[str, Any] = {}
    model_kwargs: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] | None = None

    @property
    def takes_chats(self) -> bool:
        return "message" in (self.modality_config or {})


def saved_kind(name: str) -> str | None:
    """The sentence-transformers class that saved the model, if one did."""
    if SettingsFile(name, "modules.json").content is None:
        return None
    return str(SettingsFile(name, _MODEL_FILE).settings().get("model_type", "SentenceTransformer"))


def read_sentence_files(name: str) -> SentenceFiles:
    """Takes a folder or a hub id."""
    saved_as = saved_kind(name)
    if saved_as is None:
        return SentenceFiles()
    if saved_as not in get_args(Kind):
        raise UnsupportedModelError(
            f"{name} is a {saved_as} of sentence-transformers. Only a SentenceTransformer or a CrossEncoder exports."
        )
    kind: Kind = "CrossEncoder" if saved_as == "CrossEncoder" else "SentenceTransformer"
    first, *later = list_modules(name)
    if kind == "SentenceTransformer" and not later:
        return SentenceFiles(subfolder=first.path, unknown_because="its modules.json has no Pooling module")

    model = _read_model(SettingsFile(name, _MODEL_FILE), kind)
    file = _transformer_file(name, first.path)
    transformer = _read_transformer(file, kind)
    _, given = _TASKS[transformer.transformer_task]
    modules = read_modules(name, later, given, SCORES if kind == "CrossEncoder" else SENTENCE_EMBEDDING)
    pooling = modules.pooling
    if pooling is not None and kind == "SentenceTransformer":
        pooling = msgspec.structs.replace(pooling, width=model.truncate_dim)
    call = _call_arguments(file, transformer)
    length = transformer.processor_kwargs.get("model_max_length", transformer.max_seq_length)
    if call.get("max_length") is not None:
        length = call["max_length"]
    unpassed = {*_HUB_ARGUMENTS, "model_max_length"}
    return SentenceFiles(
        kind=kind,
        subfolder=first.path,
        length=file.convert({"max_seq_length": length}, _Transformer).max_seq_length,
        saved_tokenizer=SettingsFile(name, first.path, "tokenizer_config.json").settings(),
        lowercase=bool(transformer.do_lower_case),
        tokenizer_arguments={key: value for key, value in transformer.processor_kwargs.items() if key not in unpassed},
        pads_to_length=call.get("padding") == "max_length",
        chat=_chat_format(file, transformer),
        prompts={key: text or "" for key, text in model.prompts.items()},
        default_prompt_name=model.default_prompt_name,
        pooling=pooling,
        pooling_weights=modules.weights,
        include_prompt=modules.include_prompt,
        logit_score=modules.logit_score,
        activation=model.activation_fn,
    )


def classifier_files(name: str) -> SentenceFiles:
    """For a classifier in memory. The settings of a cross-encoder that scores in another way are not its own."""
    files = read_sentence_files(name)
    return SentenceFiles() if files.pooling or files.logit_score else files


def _read_model(file: SettingsFile, kind: Kind) -> _Model:
    settings = file.settings()
    idle = {"__version__", "requirements", "model_type", "similarity_fn_name", "keep_in_fp32_modules"}
    file.allow_only(settings, {*idle, *_Model.__struct_fields__})
    model = file.convert(settings, _Model)
    if kind == "SentenceTransformer":
        model.prompts = {**STOCK_PROMPTS, **model.prompts}
    if model.default_prompt_name is not None and model.default_prompt_name not in model.prompts:
        raise file.damaged(f"default_prompt_name is {model.default_prompt_name!r}, which is not among its prompts")
    return model


def _transformer_file(name: str, folder: str) -> SettingsFile:
    for file_name in _TRANSFORMER_FILES:
        file = SettingsFile(name, folder, file_name)
        if file.content:
            break
    return file


def _read_transformer(file: SettingsFile, kind: Kind) -> _Transformer:
    settings = file.settings()
    for old, new in ("tokenizer_args", "processor"), ("model_args", "model"), ("config_args", "config"):
        if old in settings:
            settings[f"{new}_kwargs"] = settings.pop(old)
    transformer = file.convert(settings, _Transformer)
    task = transformer.transformer_task
    if task not in (_TASKS if kind == "CrossEncoder" else ["feature-extraction"]):
        raise file.unsupported("transformer_task", task)
    output, output_name = _TASKS[task]
    file.allow_only(
        settings,
        {"unpad_inputs", "backend", *_Transformer.__struct_fields__},
        module_output_name=[output_name],
        **{key: [None] for key in ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path")},
    )
    if transformer.modality_config is not None:
        text = {"method": "forward", "method_output_name": output}
        message = [text, *(text | {"format": each} for each in ("flat", "structured", "auto"))]
        file.allow_only(transformer.modality_config, set(), "modality_config's ", text=[text], message=message)
        if "text" not in transformer.modality_config:
            raise file.unsupported("modality_config", transformer.modality_config)
    file.allow_only(transformer.model_kwargs, _HUB_ARGUMENTS | _IDLE_MODEL_ARGUMENTS, "the model argument ")
    file.allow_only(transformer.config_kwargs, _HUB_ARGUMENTS | _IDLE_MODEL_ARGUMENTS, "the config argument ")
    file.allow_only(transformer.processor_kwargs, _HUB_ARGUMENTS | _TOKENIZER_ARGUMENTS, "the tokenizer argument ")
    return transformer


def _call_arguments(file: SettingsFile, transformer: _Transformer) -> dict[str, Any]:
    """Those that the tokenizer is called with. Which group wins differs between a text and a chat."""
    groups = transformer.processing_kwargs or {}
    free = {"text", "common", "chat_template"}
    file.allow_only(groups, free, "processing_kwargs' ", audio=[{}], image=[{}], video=[{}])
    text = groups.get("text", {})
    common = groups.get("common", {})
    call = text | common
    if transformer.takes_chats:
        of_chats = {key: value for key, value in groups.get("chat_template", {}).items() if key in _CALL_ARGUMENTS}
        call = common | text | of_chats
    usual: dict[str, list[Any]] = {
        "truncation": [True, "longest_first"],
        "padding": [True, "longest", "max_length"],
        "logits_to_keep": [1],
    }
    file.allow_only(call, {"max_length"}, "processing_kwargs' ", **usual)
    return call


def _chat_format(file: SettingsFile, transformer: _Transformer) -> SavedChat | None:
    if not transformer.takes_chats:
        return None
    saved = (transformer.processing_kwargs or {}).get("chat_template", {})
    arguments = {key: value for key, value in saved.items() if key not in _CALL_ARGUMENTS}
    keeps_suffix = bool(arguments.pop("restore_suffix", True))
    for key in "tokenize", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs":
        if key in arguments:
            raise file.unsupported(f"processing_kwargs' {key}", arguments[key])
    message_format = (transformer.modality_config or {})["message"].get("format", "auto")
    return SavedChat(message_format, arguments, keeps_suffix)
