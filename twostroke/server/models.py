"""The bundles that a server holds, by name."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from twostroke.bundle.manifest import Bundle, DecoderManifest, ModuleManifest
from twostroke.deploy import load
from twostroke.errors import TwostrokeError, brief
from twostroke.runtime.encoder import Encoder
from twostroke.runtime.model import Model
from twostroke.server.batching import Batcher
from twostroke.server.errors import ApiError
from twostroke.server.settings import Settings
from twostroke.server.vocabulary import Vocabulary


class ServedDecoder:
    def __init__(self, name: str, model: Model) -> None:
        self.name = name
        self.model = model
        self.defaults: dict[str, Any] = model.bundle.generation_config()
        self.vocabulary = Vocabulary(model.tokenizer)


class ServedEncoder:
    def __init__(self, name: str, encoder: Encoder) -> None:
        self.name = name
        self.encoder = encoder
        self.embed = Batcher(encoder.embed)
        self.predict = Batcher(encoder.predict)
        self.predict_raw = Batcher(partial(encoder.predict, raw_scores=True))


Served = ServedDecoder | ServedEncoder
Kind = TypeVar("Kind", ServedDecoder, ServedEncoder)

MAX_BATCH = 32  # a server has more callers at a time than a program has
_PURPOSES = {ServedDecoder: "generate text", ServedEncoder: "embed or rerank"}


class Models:
    def __init__(self, served: list[Served]) -> None:
        self.by_name = {each.name: each for each in served}
        self.decoders = [each for each in served if isinstance(each, ServedDecoder)]
        self._created = int(time.time())

    def find(self, name: str | None, kind: type[Kind]) -> Kind:
        """The name may be left out where only one model could be meant."""
        if name is None:
            candidates = [each for each in self.by_name.values() if isinstance(each, kind)]
            if len(candidates) != 1:
                raise ApiError(f"model is missing. {self._listing()}", "model")
            return candidates[0]
        served = self._named(name)
        if not isinstance(served, kind):
            raise ApiError(f"the model {name} does not {_PURPOSES[kind]}. {self._listing()}", "model")
        return served

    def card(self, name: str) -> dict[str, Any]:
        served = self._named(name)
        length = served.model.max_length if isinstance(served, ServedDecoder) else served.encoder.max_length
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "twostroke",
            "max_model_len": length,
        }

    def _named(self, name: str) -> Served:
        if name not in self.by_name:
            raise ApiError(f"there is no model {brief(name)}. {self._listing()}", "model", 404, "model_not_found")
        return self.by_name[name]

    def _listing(self) -> str:
        return f"This server has {', '.join(self.by_name)}."


def absolute(path: str) -> str:
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100 (a link keeps its own name)


def bundles_by_name(settings: Settings) -> dict[str, str]:
    """A model's name is its folder's. This finds a mistake in any of them before the first is loaded."""
    paths: dict[str, str] = {}
    for path in settings.bundles:
        if isinstance(Bundle.open(path).manifest, ModuleManifest):
            raise TwostrokeError(f"{path} holds a module, which OpenAI's API cannot call. Use it from Python.")
        name = Path(absolute(path)).name
        if name in paths:
            raise TwostrokeError(f"two bundles are both named {name}. Rename a folder, or give a link to it.")
        paths[name] = path
    if len(paths) > 1 and settings.load_options.get("engines"):
        raise TwostrokeError("--engines is for one bundle. Serve each of these by itself, or leave it out.")
    return paths


@contextmanager
def loaded_models(settings: Settings) -> Iterator[Models]:
    with ExitStack() as stack:
        served: list[Served] = []
        for name, path in bundles_by_name(settings).items():
            loaded: Model | Encoder = stack.enter_context(load(path, **_load_options(path, settings)))
            served.append(ServedDecoder(name, loaded) if isinstance(loaded, Model) else ServedEncoder(name, loaded))
        yield Models(served)


def _load_options(path: str, settings: Settings) -> dict[str, Any]:
    options = dict(settings.load_options)
    bundle = Bundle.open(path)
    engines_decide = options.get("engines") is not None and bundle.target.on_gpu  # they were built for a max_batch
    if options.get("max_batch") is None and not engines_decide and isinstance(bundle.manifest, DecoderManifest):
        options["max_batch"] = MAX_BATCH
    return options
