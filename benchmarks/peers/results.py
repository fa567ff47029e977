"""What was measured. Each record is a file of its own, so an interrupted run loses only the cell that it was in."""

from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from benchmarks.store import STORE

FOLDER = STORE / "results"
PHASES = ("decode", "prefill")

T = TypeVar("T")


class Loaded(msgspec.Struct):
    """Of one contest, by entrant."""

    errors: dict[str, float] = {}  # the mean distance of its log-probabilities from torch's
    peak_mb: dict[str, float] = {}
    start_seconds: dict[str, list[float]] = {}
    not_run: dict[str, str] = {}  # why
    step_bytes: int = 0  # of our bundle's weights


class Timed(msgspec.Struct):
    """Of one cell."""

    commit: str
    ms: dict[str, dict[str, list[float]]]  # by phase, then by entrant, then by round
    bandwidths: list[float] = []  # bytes a second, by round

    def medians(self, phase: str) -> dict[str, float]:
        return {name: float(np.median(times)) for name, times in self.ms[phase].items()}


def save(record: object, *name: str) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    partial = FOLDER / "partial"
    partial.write_bytes(msgspec.json.encode(record))
    partial.replace(_file(name))


def read(kind: type[T], *name: str) -> T | None:
    file = _file(name)
    return msgspec.json.decode(file.read_bytes(), type=kind) if file.exists() else None


def _file(name: tuple[str, ...]) -> Path:
    return FOLDER / f"{'-'.join(name)}.json"
