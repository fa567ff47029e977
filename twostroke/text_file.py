"""Reads a text file that a user hands us."""

from pathlib import Path

from twostroke.errors import RequestError


def read_text(file: Path) -> str:
    try:
        text = file.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RequestError(f"cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise RequestError(f"{file} is not UTF-8 text ({error.reason} at byte {error.start}). Save it so.") from None
    if "\0" in text:
        raise RequestError(f"{file} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return text
