"""Times twostroke beside other engines, and prints every saved result as Markdown."""

import argparse
import sys

from benchmarks.peers import chart, measure, report, results
from benchmarks.peers.plan import CONTESTS, OURS, Contest
from benchmarks.peers.reference import reference_of
from benchmarks.peers.results import Timed
from benchmarks.store import NotRunError


def prepare(contest: Contest, with_ours: bool) -> None:
    reference_of(contest.model.hub_id)
    for entrant in contest.entrants:
        if with_ours or entrant.engine != OURS:
            try:
                contest.convert(entrant)
            except NotRunError as error:
                print(f"{entrant.name} has no {contest.name}: {error}", file=sys.stderr)


def main() -> None:
    groups = list(dict.fromkeys(contest.group for contest in CONTESTS))
    cells = list(dict.fromkeys(cell.name for contest in CONTESTS for cell in contest.cells))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    about = f"of {', '.join(groups)}; or one precision of one, as in {CONTESTS[0].name}. The default is all."
    parser.add_argument("contests", nargs="*", metavar="CONTEST", help=about)
    parser.add_argument("--cell", choices=cells, help="time only this one")
    parser.add_argument("--resume", action="store_true", help="skip the cells that have a result")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--prepare", choices=["peers", "all"], help="only make the engines' files")
    only.add_argument("--report", action="store_true", help="only print what is saved")
    parser.add_argument("--chart", action="store_true", help=f"also draw {chart.FILE}")
    arguments = parser.parse_args()
    wanted = set(arguments.contests or groups)
    if unknown := wanted - {*groups, *(contest.name for contest in CONTESTS)}:
        parser.error(f"there is no contest {min(unknown)}. The groups are {', '.join(groups)}.")
    chosen = [] if arguments.report else [each for each in CONTESTS if wanted & {each.group, each.name}]

    for contest in chosen:
        prepare(contest, with_ours=arguments.prepare != "peers")
    if arguments.prepare:
        return
    for contest in chosen:
        pending = [cell for cell in contest.cells if arguments.cell in (None, cell.name)]
        if arguments.resume:
            pending = [cell for cell in pending if not results.read(Timed, contest.name, cell.name)]
        if pending:
            measure.run(contest, pending)
    outcomes = report.saved_outcomes()
    if not outcomes:
        raise SystemExit(f"there are no results in {results.FOLDER} yet.")
    report.print_all(outcomes)
    if arguments.chart:
        chart.draw(outcomes)


if __name__ == "__main__":
    main()
