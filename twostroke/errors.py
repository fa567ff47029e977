"""Every expected failure. A message gives the cause and the way out."""

import importlib.util
import re
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

TEXT_ONLY = "A bundle reads only text: send a caption or a transcript, or run the model with transformers or vLLM."
_ONE_ADAPTER = (
    "A request cannot choose an adapter. Export each adapter to a bundle of its own, and choose among the bundles."
)


class TwostrokeError(Exception):
    """The base of every expected failure."""


class UnsupportedModelError(TwostrokeError):
    """The model does something that a bundle cannot represent faithfully."""


class BundleError(TwostrokeError):
    """The folder is not a whole bundle that this release can read."""


class RequestError(TwostrokeError):
    """A prompt or an option cannot be honoured. The model stays usable."""


class ContextLengthError(RequestError):
    """A prompt, with the tokens that it asks for, is longer than the model holds."""


class LimitError(RequestError):
    """A chat template has asked for more time or memory than it may have."""


class UnavailableError(TwostrokeError):
    """This machine lacks a GPU or a package that the work needs."""


def summary(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(" .") if lines else type(error).__name__


def brief(value: object) -> str:
    """A caller's value, to quote in an error, however long or deep it is."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python prints no integer of over 4,300 digits
        return f"a vast {type(value).__name__}"


def some_of(names: Sequence[str]) -> str:
    """The first few, to list in an error."""
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")


def way_out_for(name: str) -> str | None:
    """What to do instead, if a request's option, field or part is named for media or an adapter."""
    words = set(re.findall("[a-z]+", name))
    if words & {"image", "images", "pixel", "audio", "video", "videos", "file"}:
        return TEXT_ONLY
    if words & {"lora", "adapter", "adapters"}:
        return _ONE_ADAPTER
    return None


def require_package(package: str, reason: str) -> None:
    """For one that only some models need. The reason is a clause."""
    if importlib.util.find_spec(package.replace("-", "_")) is None:
        raise UnavailableError(f"{reason}, and reading it needs {package}. Run: pip install {package}")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps imports of the packages that not every machine needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise TwostrokeError(
            f"this needs {error.name}, which is not installed. Install twostroke with its `{extra}` extra: "
            f'in a clone, pip install ".[{extra}]".'
        ) from error
