"""What torch answered, kept in the bundle so that parity needs no torch."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import damaged
from twostroke.errors import summary

Tensors = dict[str, NDArray[Any]]
_MASKED = -65504  # fp16's lowest value. One this low stands for "never", and says nothing about a tensor's scale.


@dataclass(frozen=True)
class Case:
    """One teacher-forced sequence: a prompt, then a token for each decode step."""

    token_ids: NDArray[np.int32]  # [tokens]
    position_ids: NDArray[np.int32]  # [tokens]
    prompt_length: int
    logit_indices: NDArray[np.int32]  # [rows] the tokens whose logits are compared, ascending


@dataclass(frozen=True)
class Reference:
    """A decoder's."""

    cases: list[Case]
    logits: list[NDArray[np.float32]]  # [rows, vocab] for each case, computed in fp32
    torch_errors: NDArray[np.float32]  # for each row, how far torch's own run in the bundle's dtype is from it

    def save(self, file: Path) -> None:
        arrays: dict[str, Any] = {"torch_errors": self.torch_errors, "cases": len(self.cases)}
        for index, (case, logits) in enumerate(zip(self.cases, self.logits, strict=True)):
            arrays |= {f"{name}.{index}": value for name, value in vars(case).items()}
            arrays[f"logits.{index}"] = logits
        np.savez_compressed(file, **arrays)  # beside a small model's weights, the logits are a few percent

    @classmethod
    def load(cls, file: Path) -> "Reference":
        with _reading(file) as arrays:
            indices = range(int(arrays["cases"]))
            cases = [Case(*(arrays[f"{field.name}.{i}"][()] for field in fields(Case))) for i in indices]
            return cls(cases, [arrays[f"logits.{i}"] for i in indices], arrays["torch_errors"])


@dataclass(frozen=True)
class Calls:
    """An encoder's or a module's: inputs, and the outputs that torch gave for them."""

    inputs: list[Tensors]
    outputs: list[Tensors]
    torch_errors: NDArray[np.float32]  # for each output of each call

    def save(self, file: Path) -> None:
        arrays: dict[str, Any] = {"torch_errors": self.torch_errors, "calls": len(self.inputs)}
        for side, calls in ("inputs", self.inputs), ("outputs", self.outputs):
            arrays |= {f"{side}.{i}.{name}": value for i, call in enumerate(calls) for name, value in call.items()}
        save_tensors(file, arrays)

    @classmethod
    def load(cls, file: Path) -> "Calls":
        with _reading(file) as arrays:
            indices = range(int(arrays["calls"]))
            inputs = [with_prefix(arrays, f"inputs.{index}.") for index in indices]
            outputs = [with_prefix(arrays, f"outputs.{index}.") for index in indices]
            return cls(inputs, outputs, arrays["torch_errors"])


@dataclass(frozen=True)
class AnswerCases:
    """Made-up outputs of an encoder's graph, and the vectors or scores that torch made of them."""

    outputs: list[NDArray[np.float32]]  # for each input, [tokens, width] hidden states or [labels] logits
    unpooled: NDArray[np.int64]  # [inputs]
    answers: NDArray[np.float32]  # [inputs, width]

    def save(self, file: Path) -> None:
        outputs = {f"outputs.{index}": each for index, each in enumerate(self.outputs)}
        save_tensors(file, {"unpooled": self.unpooled, "answers": self.answers, **outputs})

    @classmethod
    def load(cls, file: Path) -> "AnswerCases":
        with _reading(file) as arrays:
            outputs = [arrays[f"outputs.{index}"] for index in range(len(arrays["answers"]))]
            return cls(outputs, arrays["unpooled"], arrays["answers"])


def save_tensors(file: Path, tensors: dict[str, Any]) -> None:
    np.savez(file, **tensors)


def load_tensors(file: Path) -> Tensors:
    with _reading(file) as arrays:
        return dict(arrays)


def with_prefix(tensors: Tensors, prefix: str) -> Tensors:
    """Those whose names start with it, by the rest of their names."""
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def scale_of(tensor: NDArray[Any]) -> float:
    """Its largest magnitude, leaving out values that only mask."""
    values = tensor if tensor.dtype.kind == "f" else tensor.astype(np.float64)
    return float(np.abs(values).max(where=_is_unmasked(values), initial=0))


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """The largest error as a share of the scale, leaving out values that only mask."""
    with np.errstate(invalid="ignore"):
        error = np.abs(found.astype(np.float64) - expected).max(where=_is_unmasked(expected), initial=0)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf)) / (scale_of(expected) or 1)


def _is_unmasked(values: NDArray[Any]) -> NDArray[np.bool_]:
    return (values > _MASKED) & (values < np.inf)


@contextmanager
def _reading(file: Path) -> Iterator[Any]:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            yield arrays
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged(file, summary(error)) from error
