"""A JSON file of settings beside a model, in a folder or on the hub."""

import json
from pathlib import PurePosixPath
from typing import Any, TypeVar

import msgspec

from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.exporter.loading.files import find_file

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


class SettingsFile:
    """One JSON file. Its content is None if the model lacks it."""

    def __init__(self, model: str, *path: str) -> None:
        relative = str(PurePosixPath(*path))
        self._name = f"{relative} of {model}"
        found = find_file(model, relative)
        try:
            self.content: Any = json.loads(found.read_text(encoding="utf-8-sig")) if found else None
        except (OSError, ValueError) as error:
            raise self.damaged(summary(error)) from error

    def settings(self) -> dict[str, Any]:
        return self.convert(self.content or {}, dict[str, Any])

    def convert(self, value: object, shape: type[T]) -> T:
        try:
            return msgspec.convert(value, shape)
        except msgspec.ValidationError as error:
            raise self.damaged(summary(error)) from error

    def exactly(self, shape: type[S]) -> S:
        """The settings, which may be none but its fields."""
        self.allow_only(self.settings(), set(shape.__struct_fields__))
        return self.convert(self.settings(), shape)

    def allow_only(self, settings: dict[str, Any], free: set[str], noun: str = "", /, **fixed: list[Any]) -> None:
        """The settings that are `free` may have any value, and those that are `fixed` one of the listed ones."""
        for key, value in settings.items():
            if key not in free and value not in fixed.get(key, []):
                raise self.unsupported(f"{noun}{key}", value)

    def unsupported(self, setting: str, value: object) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self._name} sets {setting} to {value!r:.200}, which is not supported. "
            "If the model can do without it, export a copy that lacks the setting."
        )

    def damaged(self, cause: str) -> TwostrokeError:
        return TwostrokeError(f"cannot read {self._name}: {cause}. Repair it, or save the model again.")
