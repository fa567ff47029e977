"""Proves that a bundle's files are the ones that export checked, and all from the same export."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, DecoderManifest, Manifest, damaged, read_json, write_json
from twostroke.errors import BundleError
from twostroke.user_cache import file_digest

_OWN_DIGEST = "manifest_sha256"


class ReplacedError(BundleError):
    """Another bundle has taken this one's place."""


def file_sizes(folder: Path) -> dict[str, int]:
    """Of the files that the manifest lists. The generation defaults are left out: their owner may edit them."""
    unlisted = (names.MANIFEST, names.GENERATION_CONFIG)
    return {file.name: file.stat().st_size for file in sorted(folder.iterdir()) if file.name not in unlisted}


def seal(folder: Path, manifest: Manifest) -> None:
    """Writes the manifest, with each file's size and digest."""
    sizes = file_sizes(folder)
    digests = {name: file_digest(folder / name) for name in sizes}
    sealed = msgspec.structs.replace(manifest, files=sizes, sha256=digests)
    fields = json.loads(msgspec.json.encode(sealed))
    fields[_OWN_DIGEST] = _manifest_digest(fields)
    write_json(folder / names.MANIFEST, fields)


def changed_files(bundle: Bundle, digest_of: Callable[[Path], str] = file_digest) -> list[str]:
    changed = []
    fields = read_json(bundle.file(names.MANIFEST), dict[str, Any], bundle.path / names.MANIFEST)
    has_own_digest = _OWN_DIGEST in fields or bundle.manifest.format_version > 1
    if has_own_digest and fields.get(_OWN_DIGEST) != _manifest_digest(fields):
        changed.append(names.MANIFEST)
    for name in bundle.manifest.files:
        if name in bundle.manifest.sha256 and digest_of(bundle.file(name)) != bundle.manifest.sha256[name]:
            changed.append(name)
    return changed


def verify(bundle: Bundle) -> None:
    changed = changed_files(bundle)
    if changed:
        raise damaged(bundle.path / changed[0], "it has changed since the export")


@contextmanager
def pinned(path: str | os.PathLike[str]) -> Iterator[Bundle]:
    """A bundle whose files are held open, so that the block reads this one even if another takes its place."""
    with ExitStack() as held:
        bundle = _open_whole(path, held)
        held.callback(bundle.held.clear)
        before = {name: _last_write(file) for name, file in bundle.held.items()}
        yield bundle
        for name in bundle.manifest.files:
            if _last_write(bundle.file(name)) != before[name]:
                raise damaged(bundle.path / name, "it was written to while it was being read")


@contextmanager
def reading_by_path(bundle: Bundle) -> Iterator[None]:
    """Wraps a library that finds the weights by the graph's path, and so cannot be given the pinned files."""
    try:
        yield
    finally:
        for name in bundle.manifest.files:
            if not _is_same_file(bundle.file(name), bundle.path / name):
                raise ReplacedError(f"{bundle.path} was replaced while it was being read. Try again.")


def _open_whole(path: str | os.PathLike[str], held: ExitStack) -> Bundle:
    folder = Bundle.locate(path)
    while True:
        source = _hold(folder, held, os.O_PATH)
        try:
            return _open_from(folder, source, held)
        except BundleError:
            # `export --force` swaps the two folders, and then empties the old one.
            if _is_same_file(source, folder):
                raise
            held.close()


def _open_from(folder: Path, source: Path, held: ExitStack) -> Bundle:
    bundle = Bundle.read(folder, source)
    for name in (names.MANIFEST, *bundle.manifest.files):
        bundle.held[name] = _hold(source / name, held, os.O_RDONLY, folder / name)
    if isinstance(bundle.manifest, DecoderManifest):
        name = names.GENERATION_CONFIG
        bundle.held[name] = _hold(source / name, held, os.O_RDONLY, folder / name)
    return bundle


def _hold(path: Path, held: ExitStack, flags: int, shown: Path | None = None) -> Path:
    """A path that names this very file until `held` is closed."""
    try:
        descriptor = os.open(path, flags)
    except OSError as error:
        raise damaged(shown or path, str(error.strerror)) from error
    held.callback(os.close, descriptor)
    return Path(f"/proc/self/fd/{descriptor}")


def _is_same_file(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)
    return False


def _last_write(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _manifest_digest(fields: dict[str, Any]) -> str:
    """Of the values and not of the bytes, so that a checkout which converts line ends does no harm."""
    others = {name: value for name, value in fields.items() if name != _OWN_DIGEST}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()
