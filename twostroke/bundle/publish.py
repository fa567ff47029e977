"""Writes a folder so that a reader finds all of the old one or all of the new one, and never a part."""

import ctypes
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from twostroke.bundle import names
from twostroke.bundle.manifest import read_header
from twostroke.errors import BundleError, TwostrokeError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def check_bundle_replaceable(out: Path, force: bool) -> None:
    """Raises unless everything in `out` is a bundle's own, and the caller has agreed to lose it."""
    try:
        own = {names.MANIFEST, names.GENERATION_CONFIG, *read_header(out).files}
    except BundleError:
        raise TwostrokeError(
            f"{out} exists and is not a bundle, or has no readable manifest, so it is never replaced. "
            "Choose another folder, or remove this one yourself."
        ) from None
    if not force:
        raise TwostrokeError(f"{out} already holds a bundle. Replace it with --force (force=True), or choose another.")
    foreign = sorted(entry.name for entry in out.iterdir() if entry.name not in own or entry.is_dir())
    if foreign:
        raise TwostrokeError(f"{out} also holds {', '.join(foreign)}, which would be lost. Move that out first.")


@contextmanager
def publishing(out: Path, check_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `out` if the block succeeds."""
    out = out.expanduser().resolve()

    def check() -> None:
        is_empty_folder = out.is_dir() and not any(out.iterdir())
        if out.exists() and not is_empty_folder:
            check_replaceable(out)

    try:
        check()
        if out == Path.cwd() or out.is_mount():
            raise TwostrokeError(f"{out} is the current folder or a mount point. Give a folder inside it.")
        with _workspace(out) as workspace:
            staged = workspace / "new"
            staged.mkdir()
            yield staged
            for path in (*staged.iterdir(), staged):
                _flush(path)
            check()
            _move(staged, out)
            _flush(out.parent)
    except OSError as error:
        raise TwostrokeError(f"cannot write {out}: {error}.") from error


@contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    """A locked folder on the same file system as `out`. What a killed writer left in it is cleared."""
    workspace = out.with_name(f".{out.name}.twostroke-partial")
    workspace.mkdir(parents=True, exist_ok=True)
    with (workspace / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TwostrokeError(f"another process is writing {out}. Wait for it, or choose another.") from None
        try:
            _restore(workspace / "old", out)
            for name in ("new", "old"):
                shutil.rmtree(workspace / name, ignore_errors=True)
            yield workspace
        finally:
            _restore(workspace / "old", out)
            shutil.rmtree(workspace, ignore_errors=True)


def _move(staged: Path, out: Path) -> None:
    if out.exists():
        exchange = getattr(ctypes.CDLL(None), "renameat2", None)
        if exchange and exchange(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(out), _RENAME_EXCHANGE) == 0:
            return
        out.rename(staged.with_name("old"))  # this file system cannot swap two names
    staged.rename(out)


def _restore(old: Path, out: Path) -> None:
    if old.exists() and not out.exists():
        old.rename(out)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
