"""What the folders from `build -o` have in common, whatever their target."""

import hashlib
import re
from pathlib import Path

from twostroke.errors import TwostrokeError


def check_holds_only(index: str, own_file: re.Pattern[str], out: Path) -> None:
    """Raises unless `out` is absent, empty, or an earlier folder of this kind."""
    held = {entry.name for entry in out.iterdir()} if out.is_dir() else set()
    foreign = [name for name in held - {index} if not own_file.fullmatch(name)]
    if out.is_file() or foreign or (held and index not in held):
        raise TwostrokeError(f"{out} holds more than a build for this target, so it is never replaced. Choose another.")


def read_checked(file: Path, sha256: str) -> bytes:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise TwostrokeError(f"cannot read {file}: {error.strerror}. Copy the whole folder again.") from error
    if hashlib.sha256(content).hexdigest() != sha256:
        raise TwostrokeError(f"{file} is truncated or changed. Copy it again, or build it again.")
    return content
