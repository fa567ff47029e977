"""Logits recorded from torch, kept in the bundle so that parity needs no torch."""

import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import damaged
from twostroke.errors import summary


@dataclass(frozen=True)
class Case:
    """One teacher-forced sequence: a prompt, then a token for each decode step."""

    token_ids: NDArray[np.int32]  # [tokens]
    position_ids: NDArray[np.int32]  # [tokens]
    prompt_length: int
    logit_indices: NDArray[np.int32]  # [rows] the tokens whose logits are compared, ascending


@dataclass(frozen=True)
class Reference:
    cases: list[Case]
    logits: list[NDArray[np.float32]]  # [rows, vocab] for each case, computed in fp32
    # How far torch's own run in the bundle's dtype is from these: each row's largest error, as a share of its scale.
    torch_errors: NDArray[np.float32]  # [rows of all cases]

    def save(self, file: Path) -> None:
        arrays: dict[str, Any] = {"torch_errors": self.torch_errors, "cases": len(self.cases)}
        for index, (case, logits) in enumerate(zip(self.cases, self.logits, strict=True)):
            arrays |= {f"{name}.{index}": value for name, value in (vars(case) | {"logits": logits}).items()}
        np.savez(file, **arrays)

    @classmethod
    def load(cls, file: Path) -> "Reference":
        try:
            with np.load(file, allow_pickle=False) as arrays:
                indices = range(int(arrays["cases"]))
                cases = [Case(*(arrays[f"{field.name}.{i}"][()] for field in fields(Case))) for i in indices]
                return cls(cases, [arrays[f"logits.{i}"] for i in indices], arrays["torch_errors"])
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise damaged(file, summary(error)) from error


def logit_scale(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each row's largest magnitude, leaving out tokens that a model bans with its dtype's lowest value."""
    magnitudes = np.abs(logits)
    scale: NDArray[np.float32] = magnitudes.max(axis=-1, where=magnitudes < np.finfo(np.float16).max, initial=0)
    return scale
