"""Runs each section in a process of its own, and copies its lines to the screen and the report as they come."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.section import FAILED, MISSED, NOT_RUN, OK, RUNNING

ROOT = Path(__file__).parents[2]
_LEAST_SECONDS = 10  # a section needs about this long to start
_MOST_REPEATED = 5  # of a section's lines in the summary, which must fit in the end of a log


class Section(NamedTuple):
    name: str
    function: str  # "module:function", imported only in the section's process
    seconds: float
    on_gpu: bool = True
    after: str = ""  # a section that must have passed


@dataclass
class Outcome:
    section: Section
    lines: list[str] = field(default_factory=list)
    seconds: float = 0.0

    def starting(self, *beginnings: str) -> list[str]:
        return [line for line in self.lines if line.startswith(beginnings)]

    @property
    def status(self) -> str:
        if self.starting(FAILED):
            return "FAILED"
        if not self.starting(OK, MISSED):
            return "not run"
        return "partly run" if self.starting(NOT_RUN) else "passed"


def check(sections: Sequence[Section], report: Path, seconds: float, only: str = "") -> int:
    """The exit status."""
    deadline = time.monotonic() + seconds
    report.parent.mkdir(parents=True, exist_ok=True)
    with report.open("w", encoding="utf-8") as file:

        def say(text: str) -> None:
            print(text, file=file, flush=True)
            print(text, flush=True)

        say("# GPU check")
        outcomes: list[Outcome] = []
        for section in sections:
            say(f"\n## {section.name}\n\n```")
            passed = [each.section.name for each in outcomes if each.status == "passed"]
            is_needed = any(section.name == other.after for other in sections)
            seconds_left = deadline - time.monotonic()
            if section.after and section.after not in passed:
                outcomes.append(_skip(section, f"it needs the section {section.after} to pass", say))
            elif seconds_left < _LEAST_SECONDS:
                outcomes.append(_skip(section, "the time ran out", say))
            else:
                outcomes.append(_run(section, min(section.seconds, seconds_left), "" if is_needed else only, say))
            say("```")

        say(f"\n## Summary\n\n{_summary(outcomes)}\n")
        failure = _failure(outcomes)
        say(f"The check FAILED: {failure}." if failure else "All that ran is right.")
    print(f"The report is {report}")
    return int(bool(failure))


def _skip(section: Section, reason: str, say: Callable[[str], None]) -> Outcome:
    say(NOT_RUN + reason)
    return Outcome(section, [NOT_RUN + reason])


def _run(section: Section, seconds: float, only: str, say: Callable[[str], None]) -> Outcome:
    outcome = Outcome(section)
    start = time.monotonic()
    command = [sys.executable, "-u", "-m", "benchmarks.gpu.section", section.function, str(seconds), only]
    process = subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", process_group=0
    )

    def copy_lines() -> None:
        for line in process.stdout:
            outcome.lines.append(line.rstrip())
            say(line.rstrip())

    reader = threading.Thread(target=copy_lines, daemon=True)
    reader.start()
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
    reader.join(5)  # a process that is stuck in the driver may never close its pipe

    if status != 0:
        started = outcome.starting(RUNNING)
        place = f"last started {started[-1].removeprefix(RUNNING)}" if started else "started no case"
        was_left_little = status is None and seconds < section.seconds / 2  # so it need not have hung
        verdict = NOT_RUN if was_left_little else FAILED
        outcome.lines.append(f"{verdict}the section {_ending(status, seconds)}. It had {place}")
        say(outcome.lines[-1])
    outcome.seconds = time.monotonic() - start
    return outcome


def _ending(status: int | None, seconds: float) -> str:
    if status is None:
        return f"was stopped after {seconds:.0f} s"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"ended with status {status}"


def _summary(outcomes: list[Outcome]) -> str:
    lines = ["| Section | Result | Right | Right, and missed a target | Failed | Seconds |", "|---" * 6 + "|"]
    for outcome in outcomes:
        counts = [len(outcome.starting(word)) for word in (OK, MISSED, FAILED)]
        cells = [outcome.section.name, outcome.status, *counts, round(outcome.seconds)]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    lines.append("")
    for outcome in outcomes:
        for line in outcome.starting(FAILED, NOT_RUN)[:_MOST_REPEATED]:
            lines.append(f"- {outcome.section.name}: {line[:250]}")
    return "\n".join(lines)


def _failure(outcomes: list[Outcome]) -> str:
    failed = [each.section.name for each in outcomes if each.status == "FAILED"]
    if failed:
        return f"see {', '.join(failed)}"
    if not any(each.section.on_gpu and each.starting(OK, MISSED) for each in outcomes):
        return "nothing ran on a GPU"
    return ""
