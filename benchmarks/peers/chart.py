"""Each cell's speed over the fastest peer's, as a picture."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers.report import BATCH_1, BATCH_8, LONGER, PREFILL, Outcome, by_label

FILE = Path("docs/benchmark.svg")

_PANELS = {"Decode, batch 1": (BATCH_1, LONGER), BATCH_8: (BATCH_8,), PREFILL: (PREFILL,)}


def draw(outcomes: Sequence[Outcome]) -> None:
    from matplotlib import pyplot

    groups = by_label(outcomes)
    size = (9, 1.2 + 0.28 * len(groups))
    figure, axes = pyplot.subplots(1, len(_PANELS), figsize=size, sharex=True, sharey=True, layout="constrained")
    for axis, (title, kinds) in zip(axes, _PANELS.items(), strict=True):
        for row, own in enumerate(groups.values()):
            ratios = [each.ratio for each in own if each.kind in kinds]
            axis.plot(ratios, [row] * len(ratios), "o", color="#4a7fb5", alpha=0.7)
        axis.axvline(1, color="black", linewidth=1)
        axis.grid(axis="y", color="#e5e5e5")
        axis.set_title(title)
        axis.set_yticks(range(len(groups)), groups)
    axes[0].set_xlim(left=0)
    axes[0].invert_yaxis()
    figure.supxlabel("twostroke's speed over the fastest peer's, in each cell", fontsize="medium")
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(FILE, metadata={"Date": None})
