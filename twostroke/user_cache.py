"""The per-user cache of compiled kernels and engines. A file that fails its checksum counts as missing."""

import fcntl
import hashlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from twostroke.errors import TwostrokeError, summary


def cache_root() -> Path:
    """Native code is loaded from here, so it is private to the user."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("TWOSTROKE_CACHE") or f"{shared}/twostroke")
    try:
        root = root.expanduser().absolute()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the second, for a user who has no home
        raise TwostrokeError(f"cannot create {root}: {summary(error)}. Set TWOSTROKE_CACHE to a folder.") from error
    return root


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def locked(name: str) -> Iterator[Path]:
    """An entry's path. Other processes that want it wait, so that it is made once."""
    entry = cache_root() / name
    file = entry.with_name(f".{name}.lock")
    lock: BinaryIO
    with _writing(entry):
        try:
            lock = file.open("ab")
        except OSError:
            if not file.is_file():
                raise
            lock = file.open("rb")  # a read-only one locks as well, except over NFS
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield entry


def read_entry(name: str) -> bytes | None:
    """None if it is missing or damaged. It takes no lock, so that a filled cache may be read-only."""
    entry = cache_root() / name
    try:
        content = entry.read_bytes()
        checksum = _checksum_file(entry).read_bytes()
    except OSError:
        return None
    return content if checksum == _checksum(content) else None


def write_entry(name: str, content: bytes) -> None:
    """Replaces it in one step. Call it under the entry's lock."""
    entry = cache_root() / name
    partial = _partial(entry)
    with _writing(entry):
        for file, data in (_checksum_file(entry), _checksum(content)), (entry, content):
            partial.unlink(missing_ok=True)
            partial.write_bytes(data)
            partial.replace(file)


def cached_file(name: str, make: Callable[[Path], object], again: bool = False) -> Path:
    """Calls `make` with a path to write, unless the entry is there and sound and is not wanted `again`."""
    entry = cache_root() / name
    if not again and read_entry(name) is not None:
        return entry
    with locked(name):
        if again or read_entry(name) is None:
            partial = _partial(entry)
            with _writing(entry):  # so that a read-only cache is named as the cause, and before the work
                partial.unlink(missing_ok=True)
                partial.touch()
            try:
                make(partial)
                write_entry(name, partial.read_bytes())
            finally:
                partial.unlink(missing_ok=True)
        return entry


def cached_bytes(name: str, make: Callable[[], bytes]) -> bytes:
    """For what can be made without the cache: if that cannot be written, every call makes it."""
    content = read_entry(name)
    if content is not None:
        return content
    content = make()
    try:
        with locked(name):
            write_entry(name, content)
    except TwostrokeError as error:
        warnings.warn(f"twostroke must repeat some work at every load: {error}", stacklevel=1)
    return content


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_file(entry: Path) -> Path:
    return entry.with_name(f"checksum-{entry.name}.sha256")


def _partial(entry: Path) -> Path:
    return entry.with_name(f".partial-{entry.name}")


@contextmanager
def _writing(entry: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        state = "damaged or unusable" if os.path.lexists(entry) else "missing"
        raise TwostrokeError(
            f"{entry.name} is {state}, and twostroke cannot write to {entry.parent}: {error.strerror}. "
            "Set TWOSTROKE_CACHE to a folder that it can write to."
        ) from error


def sha256_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def file_digest(file: Path) -> str:
    """As `sha256_of`, but a large file's is kept until the file is written to: no program can set back a ctime."""
    status = file.stat()
    # A second write within one tick of the file system's clock would leave the times as they are.
    has_whole_seconds = status.st_ctime_ns % 10**9 == 0
    tick = 2.0 if has_whole_seconds else 0.05
    if status.st_size < 2**22 or time.time() - status.st_ctime < tick:
        return sha256_of(file)
    key = fingerprint(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    try:
        return cached_file(f"digest-{key}", lambda record: record.write_text(sha256_of(file))).read_text()
    except (TwostrokeError, OSError):  # the cache is read-only or full
        return sha256_of(file)
