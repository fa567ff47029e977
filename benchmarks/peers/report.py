"""The saved results as Markdown: the targets first, then each model, then every cell."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np

from benchmarks.harness import print_table, spread
from benchmarks.peers import results
from benchmarks.peers.plan import CONTESTS, ENGINES, LLAMA_CPP, OURS, PEERS, Cell, Contest, Entrant
from benchmarks.peers.results import PHASES, Loaded, Timed

BATCH_1, BATCH_8, LONGER, PREFILL = KINDS = (
    "Decode, batch 1, prompt 128",
    "Decode, batch 8",
    "Decode, batch 1, longer prompts",
    "Prefill",
)
_LEAST_RATIOS = {BATCH_1: 1.45, BATCH_8: 2.2, PREFILL: 1.6}
_LEAST_WORST = 1.0
_LEAST_SHARE = 0.75
_LEAST_ENCODER_RATIO = 1.25
_MOST_START_RATIO = 2.0


@dataclass(frozen=True)
class Outcome:
    """One phase of one cell."""

    contest: Contest
    cell: Cell
    phase: str
    timed: Timed

    @property
    def kind(self) -> str:
        if self.phase == "prefill":
            return PREFILL
        if self.cell.batch > 1:
            return BATCH_8
        return BATCH_1 if self.cell.prompt == 128 else LONGER

    @property
    def work(self) -> str:
        return f"{self.cell.batch} × {self.cell.prompt:,}" + (", top-p" if self.cell.sampled else "")

    @property
    def ratio(self) -> float:
        """Our speed over the fastest peer's."""
        return self.over(self.fastest(*PEERS))

    def over(self, peer: Entrant) -> float:
        medians = self.timed.medians(self.phase)
        return medians[peer.name] / medians[OURS]

    def fastest(self, *engines: str) -> Entrant | None:
        """Of those engines' settings that count."""
        ran = self.timed.ms[self.phase]
        entrants = [each for each in self.contest.entrants if each.engine in engines and each.name in ran]
        return min((each for each in entrants if each.counts), key=self.over, default=None)


def saved_outcomes() -> list[Outcome]:
    outcomes = []
    for contest in CONTESTS:
        for cell in contest.cells:
            timed = results.read(Timed, contest.name, cell.name)
            phases = ["decode"] if cell.sampled else PHASES  # sampling does not change a prefill
            outcomes += [Outcome(contest, cell, phase, timed) for phase in phases if timed]
    return [outcome for outcome in outcomes if outcome.fastest(*PEERS)]


def label(contest: Contest) -> str:
    return f"{contest.model.name} {contest.precision}"


def by_label(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(label(outcome.contest), []).append(outcome)
    return groups


def print_all(outcomes: Sequence[Outcome]) -> None:
    groups = by_label(outcomes)
    # A long context's contest loads the same files as its model's own, which comes first.
    loads = {name: results.read(Loaded, own[0].contest.name) or Loaded() for name, own in groups.items()}
    shares = {name: bandwidth_share(own, loads[name]) for name, own in groups.items()}
    starts = {name: _start_ratio(loaded) for name, loaded in loads.items()}

    print_table(["twostroke", "Measured", "Target", ""], targets(outcomes, shares.values(), starts.values()))
    rows = []
    for name, own in groups.items():
        means = [_mean(each.ratio for each in own if each.kind == kind) for kind in KINDS]
        rows.append([name, *(_text(mean) for mean in means), _text(shares[name], ".0%"), _text(starts[name])])
    print_table(["× the fastest peer", *KINDS, "Share of the bandwidth", "Start over llama.cpp's"], rows)
    _print_peers(outcomes)
    _print_loads(groups, loads)
    for phase in PHASES:
        _print_cells(phase, [each for each in outcomes if each.phase == phase])
    _print_notes(outcomes, loads)


def targets(
    outcomes: Sequence[Outcome], shares: Iterable[float | None], starts: Iterable[float | None]
) -> list[list[str]]:
    rows = []
    for kind in KINDS:
        mean = _mean(each.ratio for each in outcomes if each.kind == kind)
        rows.append(_at_least(f"{kind}, × the fastest peer", mean, _LEAST_RATIOS.get(kind)))
    worst = min(outcomes, key=lambda each: each.ratio)
    where = f"{label(worst.contest)}, {worst.phase}, {worst.work}"
    rows.append(_at_least(f"The worst cell ({where})", worst.ratio, _LEAST_WORST))
    share = _mean(filter(None, shares))
    rows.append(_at_least("Quantized decode, share of the bandwidth", share, _LEAST_SHARE, ".0%"))
    encoders = results.read(dict[str, list[float]], "encoders") or {}
    for precision in "fp32", "int8":
        mean = _mean(encoders.get(precision, []))
        rows.append(_at_least(f"Encoders in {precision}, × CTranslate2", mean, _LEAST_ENCODER_RATIO))
    start = max(filter(None, starts), default=None)
    verdict = _verdict(start and start <= _MOST_START_RATIO)
    what = "Start to first token over llama.cpp's, at worst"
    return [*rows, [what, _text(start), f"at most {_MOST_START_RATIO:.2f}", verdict]]


def bandwidth_share(outcomes: Sequence[Outcome], loaded: Loaded) -> float | None:
    """The stored bytes that a quantized greedy step at 1 × 128 needs, over what the memory can read in its time."""
    for each in outcomes:
        if each.kind == BATCH_1 and not each.cell.sampled and each.contest.precision != "fp32":
            readable = np.multiply(each.timed.bandwidths, each.timed.ms["decode"][OURS]) / 1e3
            return float(np.median(loaded.step_bytes / readable))
    return None


def _start_ratio(loaded: Loaded) -> float | None:
    ours, theirs = _starts(loaded)
    return ours and theirs and ours / theirs


def _starts(loaded: Loaded) -> tuple[float | None, float | None]:
    """Seconds: ours, and llama.cpp's with the file that starts soonest."""
    medians = {name: float(np.median(times)) for name, times in loaded.start_seconds.items()}
    ours = medians.pop(OURS, None)
    return ours, min(medians.values(), default=None)


def _print_peers(outcomes: Sequence[Outcome]) -> None:
    """Each peer alone, over the cells that it ran."""
    ratios: dict[str, dict[str, list[float]]] = {}
    for outcome in outcomes:
        peers = {name: outcome.fastest(name) for name in PEERS}
        shown = [
            each for each in outcome.contest.entrants if not each.counts and each.name in outcome.timed.ms["decode"]
        ]
        peers |= {f"{each.name} in the fp32 rows, not counted": each for each in shown}
        for name, peer in peers.items():
            if peer:
                ratios.setdefault(name, {}).setdefault(outcome.kind, []).append(outcome.over(peer))
    rows = [[name, *(_text(_mean(own.get(kind, []))) for kind in KINDS)] for name, own in ratios.items()]
    print_table(["× each peer", *KINDS], rows)


def _print_loads(groups: dict[str, list[Outcome]], loads: dict[str, Loaded]) -> None:
    errors, costs = [], []
    for name, loaded in loads.items():
        entrants = [each for each in groups[name][0].contest.entrants if each.counts and each.name in loaded.errors]
        by_engine = {engine: [each.name for each in entrants if each.engine == engine] for engine in ENGINES}
        errors.append([name, *(_range([loaded.errors[each] for each in own]) for own in by_engine.values())])
        peaks = [min((loaded.peak_mb[each] for each in own), default=None) for own in by_engine.values()]
        costs.append([name, *(_text(peak, ",.0f") for peak in peaks), *map(_text, _starts(loaded))])
    print_table(["Error in nats", *ENGINES], errors)
    print_table(["Peak MB", *ENGINES, f"Start s, {OURS}", LLAMA_CPP], costs)


def _print_cells(phase: str, outcomes: Sequence[Outcome]) -> None:
    rows = []
    for outcome in outcomes:
        times = outcome.timed.ms[phase]
        bests = [outcome.fastest(engine) for engine in ENGINES]
        figures = [spread(times[best.name], int(phase == "decode")) if best else "" for best in bests]
        fastest = outcome.fastest(*PEERS)
        rows.append([label(outcome.contest), outcome.work, *figures, fastest.name, f"**{outcome.ratio:.2f}**"])
    print_table([f"{phase.capitalize()} ms", "Batch × prompt", *ENGINES, "Fastest peer", "× that"], rows)


def _print_notes(outcomes: Sequence[Outcome], loads: dict[str, Loaded]) -> None:
    for name, loaded in loads.items():
        for entrant, reason in loaded.not_run.items():
            print(f"- {entrant} was not run on {name}: {reason}")
    measured = len({(each.contest.name, each.cell) for each in outcomes})
    planned = sum(len(contest.cells) for contest in CONTESTS)
    commits = ", ".join(sorted({each.timed.commit for each in outcomes}))
    bandwidth = np.median([rate for each in outcomes for rate in each.timed.bandwidths]) / 1e9
    print(f"- These are {measured} of the {planned} cells, at {commits}. The memory read {bandwidth:.0f} GB/s.")


def _at_least(what: str, value: float | None, least: float | None, form: str = ".2f") -> list[str]:
    if least is None:
        return [what, _text(value, form), "", ""]
    return [what, _text(value, form), _text(least, form), _verdict(value and value >= least)]


def _verdict(is_met: bool | None) -> str:
    return {True: "met", False: "missed", None: "not measured"}[is_met]


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return geometric_mean(listed) if listed else None


def _range(errors: Sequence[float]) -> str:
    ends = [f"{each:.3f}" for each in sorted(errors)]
    return " to ".join(dict.fromkeys(ends[:1] + ends[-1:]))


def _text(value: float | None, form: str = ".2f") -> str:
    return "" if value is None else format(value, form)
