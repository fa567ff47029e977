"""A section's process: `python -m benchmarks.gpu.section MODULE:FUNCTION SECONDS TEXT`. The function takes the Machine
and gives cases. Each one whose name holds TEXT is named, then run, and its result printed."""

import faulthandler
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable

from benchmarks.gpu.devices import WrongResultError
from benchmarks.gpu.machine import MISSED_TARGET, Case, Machine, NotRunError
from twostroke.errors import summary

RUNNING, OK, MISSED, FAILED, NOT_RUN = "running: ", "ok: ", "missed: ", "FAILED: ", "not run: "  # how lines begin
_MOST_ERRORS = 5  # in a row. After a bad address, every CUDA call of the process fails.


def run_cases(machine: Machine, cases: Iterable[Case], only: str = "") -> None:
    errors = 0
    for name, check in cases:
        if only not in name:
            continue
        if machine.seconds_left() <= 0:
            raise NotRunError(f"the time ran out before {name}, and the cases after it")
        if errors == _MOST_ERRORS:
            raise NotRunError(f"{name}, and the cases after it, since the last {errors} raised errors")
        print(RUNNING + name, flush=True)
        try:
            line = _result(name, check)
            errors = 0
        except Exception as error:
            traceback.print_exc()
            line = f"{FAILED}{name}: {type(error).__name__}: {summary(error)}"
            errors += 1
        print(line, flush=True)


def _result(name: str, check: Callable[[], str | None]) -> str:
    try:
        figures = check()
    except NotRunError as reason:
        return f"{NOT_RUN}{name}: {reason}"
    except WrongResultError as error:
        return f"{FAILED}{name}: {error}"
    if figures is None:
        return OK + name
    return f"{MISSED if MISSED_TARGET in figures else OK}{name}: {figures}"


def main(function: str, seconds: float, only: str) -> None:
    # A crash, or a hang as the time runs out, then shows where each thread was.
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.97 * seconds)
    machine = Machine(0.85 * seconds)  # so that the last case has time to end
    try:
        run_cases(machine, pkgutil.resolve_name(function)(machine), only)
    except NotRunError as reason:
        print(f"{NOT_RUN}{reason}")
    except ModuleNotFoundError as error:
        if not error.name or error.name.startswith(("twostroke", "benchmarks")) or "." in error.name:
            raise
        print(f"{NOT_RUN}{error.name} is not installed")


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), sys.argv[3])
