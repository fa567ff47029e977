"""Every expected failure. A message gives the cause and the way out."""

from collections.abc import Iterator
from contextlib import contextmanager


class TwostrokeError(Exception):
    """The base of every expected failure."""


class UnsupportedModelError(TwostrokeError):
    """The model does something that a bundle cannot represent faithfully."""


class BundleError(TwostrokeError):
    """The folder is not a whole bundle that this release can read."""


class RequestError(TwostrokeError):
    """A prompt or an option cannot be honoured. The model stays usable."""


class UnavailableError(TwostrokeError):
    """This machine lacks a GPU or a package that the work needs."""


def summary(error: BaseException) -> str:
    """The first line of a library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(" .") if lines else type(error).__name__


@contextmanager
def needs_export_extra() -> Iterator[None]:
    """Wraps imports of the packages that a deployment machine does without."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise TwostrokeError(
            f"this needs {error.name}, which is not installed. Install twostroke with its `export` extra: "
            'in a clone, pip install ".[export]".'
        ) from error
