"""How far a bundle's logits are from torch's, in figures and in words."""

from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.reference import logit_scale


@dataclass(frozen=True)
class Row:
    """Both sides' [vocab] logits for one token."""

    step: int
    sequence: int
    token: int
    expected: NDArray[np.float32]
    found: NDArray[np.float32]


class Element(msgspec.Struct, frozen=True):
    step: int
    sequence: int
    token: int  # its index in the sequence
    token_id: int  # the column
    expected: float
    found: float


class Figures(msgspec.Struct, frozen=True):
    max_abs_error: float
    mean_abs_error: float
    max_rel_error: float  # of each row's scale, as are the next and the tolerance
    mean_rel_error: float
    mismatch_ratio: float  # the share of logits that are out of tolerance
    worst: Element
    top1_agreement: float
    mean_kl: float  # of the bundle's distribution from torch's, in nats
    max_kl: float


class Divergence(msgspec.Struct, frozen=True):
    step: int
    layer: int | None = None
    module: str | None = None


class Report(Figures, frozen=True, kw_only=True):
    passed: bool
    backend: str
    against: str
    rows: int
    steps: int
    tolerance: float
    weights_intact: bool
    first_divergence: Divergence | None

    def headline(self) -> str:
        return (
            f"{self.rows} rows of logits over {self.steps} steps are within {self.max_rel_error:.1e} of torch's "
            f"(tolerance {self.tolerance:.1e})"
        )

    def __str__(self) -> str:
        worst = self.worst
        lines = {
            "absolute error": f"max {self.max_abs_error:.2e}, mean {self.mean_abs_error:.2e}",
            "relative error": f"max {self.max_rel_error:.2e}, mean {self.mean_rel_error:.2e}",
            "tolerance": f"{self.tolerance:.2e} of each row's largest logit",
            "mismatch ratio": f"{self.mismatch_ratio:.4%}",
            "worst element": f"step {worst.step}, sequence {worst.sequence}, token {worst.token}, "
            f"token id {worst.token_id}: {worst.found:.7g} for torch's {worst.expected:.7g}",
            "top-1 agreement": f"{self.top1_agreement:.1%}",
            "KL": f"max {self.max_kl:.2e}, mean {self.mean_kl:.2e}",
        }
        if self.first_divergence:
            lines["first divergence"] = f"step {self.first_divergence.step}"
        if not self.weights_intact:
            lines["weights"] = "changed since the export. Copy the bundle again, or export it again."
        verdict = "PASSED" if self.passed else "FAILED"
        title = f"parity {verdict}: {self.backend} against {self.against}, {self.rows} rows over {self.steps} steps"
        return "\n".join([title, *(f"  {name:<17}{text}" for name, text in lines.items())])


def measure(rows: list[Row], tolerance: float) -> Figures:
    """A NaN counts as an infinite error."""
    absolute, relative, mismatches, kl, columns = [], [], [], [], []
    with np.errstate(all="ignore"):
        for row in rows:
            error = np.where(row.found == row.expected, 0, np.abs(row.found - row.expected))
            error[np.isnan(error)] = np.inf
            share = error / max(logit_scale(row.expected), np.finfo(np.float32).tiny)
            absolute.append((error.max(), error.mean()))
            relative.append((share.max(), share.mean()))
            mismatches.append((share > tolerance).mean())
            columns.append(int(error.argmax()))
            kl.append(_kl(row.expected, row.found))
    index = int(np.argmax([largest for largest, _ in relative]))
    row, column = rows[index], columns[index]
    return Figures(
        max_abs_error=float(max(largest for largest, _ in absolute)),
        mean_abs_error=float(np.mean([mean for _, mean in absolute])),
        max_rel_error=float(relative[index][0]),
        mean_rel_error=float(np.mean([mean for _, mean in relative])),
        mismatch_ratio=float(np.mean(mismatches)),
        worst=Element(row.step, row.sequence, row.token, column, float(row.expected[column]), float(row.found[column])),
        top1_agreement=float(np.mean([row.found.argmax() == row.expected.argmax() for row in rows])),
        mean_kl=float(np.mean(kl)),
        max_kl=max(kl),
    )


def _kl(expected: NDArray[np.float32], found: NDArray[np.float32]) -> float:
    p, q = _log_softmax(expected), _log_softmax(found)
    divergence = float(np.sum(np.exp(p) * (p - q), where=np.exp(p) > 0))
    return np.inf if np.isnan(divergence) else max(divergence, 0.0)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    result: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return result
