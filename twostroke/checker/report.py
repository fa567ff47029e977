"""The outcome of comparing a bundle with torch."""

import msgspec

from twostroke.checker.figures import Element, Figures


class Divergence(msgspec.Struct, frozen=True):
    step: int
    layer: int | None = None  # the block's index, from 0
    module: str | None = None  # its path in the torch model

    def __str__(self) -> str:
        parts = [f"step {self.step}"]
        if self.layer is not None:
            parts.append(f"block {self.layer}")
        if self.module:
            parts.append(self.module)
        return ", ".join(parts)


class DivergingToken(msgspec.Struct, frozen=True):
    """Where the bundle's best next token is not torch's. Tokens are text if there is a tokenizer, and otherwise ids."""

    step: int
    context: str
    expected: str
    found: str


class TextReport(msgspec.Struct, frozen=True):
    """How the bundle's token ids and text compare with a transformers tokenizer's."""

    against: str = ""
    cases: int = 0
    differences: list[str] = []

    def __str__(self) -> str:
        if not self.differences:
            return f"{self.cases} cases equal {self.against}"
        return f"{len(self.differences)} of {self.cases} cases differ from {self.against}: {self.differences[0]}"


class Report(Figures, frozen=True, kw_only=True):
    backend: str
    against: str
    outputs: int
    steps: int
    least_tolerance: float  # less than `tolerance` only for a quantized bundle, whose outputs have their own
    mean_tolerance: float | None = None  # for mean_rel_error. Only a quantized bundle has one.
    weights_intact: bool = True
    changed_files: tuple[str, ...] = ()
    text: TextReport = TextReport()
    answers_difference: str | None = None  # in what `embed` and `predict` do after the graph
    first_divergence: Divergence | None
    error_by_step: list[float]  # the largest relative error
    error_by_layer: dict[str, float]  # by block, at the first divergence or else at the first step; needs `against`
    worst_mismatch: Element | None  # the worst element of the outputs that are out of tolerance
    worst_elements: list[Element]
    diverging_tokens: list[DivergingToken]
    prompts: list[str]

    def headline(self) -> str:
        return (
            f"{self.outputs} outputs over {self.steps} steps are within {self.max_rel_error:.1e} of torch's "
            f"(tolerance {self.tolerance:.1e})"
        )

    def title(self) -> str:
        verdict = "PASSED" if self.passed else "FAILED"
        return (
            f"parity {verdict}: {self.backend} against {self.against}, {self.outputs} outputs over {self.steps} steps"
        )

    def lines(self) -> dict[str, str]:
        lines = {}
        if self.first_divergence:
            hint = "" if self.error_by_layer else " (--against the model names the module)"
            lines["first divergence"] = f"{self.first_divergence}{hint}"
        if self.changed_files:
            changed = ", ".join(self.changed_files)
            lines["files"] = f"{changed} changed since the export. Copy the bundle again, or export it again."
        if self.text.cases:
            lines["text"] = str(self.text)
        if self.answers_difference:
            lines["answers"] = self.answers_difference
        if self.shape_mismatch:
            lines["shape"] = self.shape_mismatch
        lines["absolute error"] = f"max {self.max_abs_error:.2e}, mean {self.mean_abs_error:.2e}"
        lines["relative error"] = f"max {self.max_rel_error:.2e}, mean {self.mean_rel_error:.2e}"
        lines["tolerance"] = f"{self.tolerance:.2e} of each output's largest value"
        if self.least_tolerance < self.tolerance:
            lines["tolerance"] = f"{self.least_tolerance:.2e} to {lines['tolerance']}"
        if self.mean_tolerance is not None:
            lines["tolerance"] += f", and {self.mean_tolerance:.2e} on average"
        lines["mismatch ratio"] = f"{self.mismatch_ratio:.4%}"
        if self.worst:
            lines["worst element"] = _describe(self.worst)
        if self.worst_mismatch and self.worst_mismatch != self.worst:
            lines["worst mismatch"] = _describe(self.worst_mismatch)
        if self.top1_agreement is not None:
            lines["top-1 agreement"] = f"{self.top1_agreement:.1%}"
        if self.max_kl is not None:
            lines["KL"] = f"max {self.max_kl:.2e}, mean {self.mean_kl:.2e}"
        return lines

    def __str__(self) -> str:
        return "\n".join([self.title(), *(f"  {name:<17}{text}" for name, text in self.lines().items())])


def _describe(element: Element) -> str:
    place = f"step {element.step}, {element.output} {list(element.index)}"
    return f"{place}: {element.found:.7g} for torch's {element.expected:.7g}"
