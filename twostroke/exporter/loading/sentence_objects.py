"""Takes a SentenceTransformer or a CrossEncoder as it is in memory.

The library saves its settings, without the model's weights, and they are read back as any folder's are.
"""

import copy
import dataclasses
import shutil
import sys
import tempfile
import weakref
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.exporter.loading.compiled import uncompiled
from twostroke.exporter.loading.kinds import not_for_text
from twostroke.exporter.loading.merge import without_peft_wrapper
from twostroke.exporter.loading.unsaved import check_all_is_saved
from twostroke.exporter.sentence_files import SentenceFiles, read_sentence_files


@dataclass(frozen=True, eq=False)
class SentenceObject:
    kind: str
    name: str  # the folder of its settings, which lasts as long as this does
    model: PreTrainedModel  # the caller's own
    tokenizer: PreTrainedTokenizerBase  # a copy
    files: SentenceFiles

    def __str__(self) -> str:
        return self.kind


def is_sentence_object(source: object) -> bool:
    is_imported = sys.modules.get("sentence_transformers") is not None
    return is_imported and any(kind.__module__.startswith("sentence_transformers.") for kind in type(source).__mro__)


def read_sentence_object(source: Any) -> SentenceObject:
    kind = type(source).__name__
    modules = {name: uncompiled(module) for name, module in getattr(source, "_modules", {}).items()}
    first = next(iter(modules.values()), None)
    model = uncompiled(without_peft_wrapper(uncompiled(getattr(first, "model", None))))
    if first is None or not isinstance(model, PreTrainedModel):
        raise UnsupportedModelError(
            f"the {kind} does not start with a Transformer module that runs in torch. Load it with backend='torch'. "
            "If it has other modules, wrap it in a torch module for export_module."
        )
    if first.tokenizer is None:
        raise not_for_text(type(model).__name__)
    tokenizer = copy.deepcopy(first.tokenizer)

    folder = tempfile.mkdtemp(prefix="twostroke-")
    remove = weakref.finalize(tokenizer, shutil.rmtree, folder, ignore_errors=True)
    try:
        _save_settings(source, modules, model, tokenizer, folder)
        files = read_sentence_files(folder)
        check_all_is_saved(source, list(modules.values()), folder, files.activation)
    except Exception as error:
        remove()
        if isinstance(error, TwostrokeError):
            raise type(error)(str(error).replace(folder, f"the {kind}")) from error
        raise TwostrokeError(f"sentence-transformers cannot save the {kind}'s settings: {summary(error)}.") from error
    # Loading would bring max_seq_length down to the model's positions. An object keeps what it was given.
    files = dataclasses.replace(files, length=files.length or min(first.max_seq_length, 2**31))
    return SentenceObject(kind, folder, model, tokenizer, files)


def _save_settings(
    source: Any, modules: dict[str, Any], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: str
) -> None:
    name = next(iter(modules))
    first = copy.copy(modules[name])

    def save_without_weights(path: str, **_: object) -> None:
        copy.deepcopy(model.config).save_pretrained(path)
        tokenizer.save_pretrained(path)
        modules[name].save_config(path)

    first.save = save_without_weights
    twin = copy.copy(source)
    twin._modules = modules | {name: first}
    twin.save(folder, create_model_card=False)
