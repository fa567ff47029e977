"""The kernels that TensorRT-RTX compiles as it runs: shared by a model's contexts, and kept for its next load."""

from contextlib import suppress
from typing import Any

from twostroke.errors import TwostrokeError
from twostroke.runtime.backends.tensorrt.library import TensorRT
from twostroke.user_cache import locked, read_entry, write_entry


class RuntimeCache:
    def __init__(self, library: TensorRT, engine: Any, name: str) -> None:
        self._library = library
        self._name = name
        self._config = engine.create_runtime_config()
        self._cache = library.require(self._config.create_runtime_cache(), "create a runtime cache")
        self._saved = read_entry(name)
        if self._saved:
            self._cache.deserialize(self._saved)  # it stays empty if that came from another driver

    def attach(self, config: Any) -> None:
        self._library.require(config.set_runtime_cache(self._cache), "use its runtime cache")

    def close(self) -> None:
        """After the last context that used it."""
        serialized = self._cache.serialize()
        content = None if serialized is None else bytes(serialized)
        self._cache = None
        self._config = None
        if content and content != self._saved:
            with suppress(TwostrokeError), locked(self._name):  # with a read-only cache, each load compiles
                write_entry(self._name, content)
