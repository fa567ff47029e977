"""The per-user cache of compiled kernels and engines."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from twostroke.errors import TwostrokeError, summary


def cache_root() -> Path:
    """Native code is loaded from here, so it is private to the user."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(os.environ.get("TWOSTROKE_CACHE") or f"{shared}/twostroke")
    try:
        (root := root.expanduser().absolute()).mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the second, for a user who has no home
        raise TwostrokeError(f"cannot create {root}: {summary(error)}. Set TWOSTROKE_CACHE to a folder.") from error
    return root


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def locked(name: str) -> Iterator[Path]:
    """An entry's path. Other processes that want it wait, so that it is made once."""
    entry = cache_root() / name
    try:
        lock = entry.with_name(f".{name}.lock").open("w")
    except OSError as error:
        raise TwostrokeError(f"cannot write to {entry.parent}: {error.strerror}. Set TWOSTROKE_CACHE.") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield entry


def cached_file(name: str, make: Callable[[Path], object]) -> Path:
    """Calls `make` with a path to write, unless the file exists. A file that exists is whole."""
    if (entry := cache_root() / name).exists():  # without the lock, so that a filled cache may be read-only
        return entry
    with locked(name):
        if not entry.exists():
            partial = entry.with_name(f".partial-{name}")
            make(partial)
            with partial.open("rb") as written:
                os.fsync(written.fileno())
            partial.rename(entry)
        return entry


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
