"""Runs the checks that this machine allows, and writes one report. Exits with 1 if any failed."""

import argparse
import sys
import time
import traceback
from pathlib import Path

from benchmarks.gpu.correctness import compute_sanitizer, kernel_correctness
from benchmarks.gpu.devices import WrongResultError
from benchmarks.gpu.machine import Machine, NotRunError, table
from benchmarks.gpu.runtime import engines, graph_replay
from benchmarks.gpu.speed import decode_speed, prefill_speed, sampling_speed

# A section takes the Machine and returns Markdown, or raises NotRunError; anything else that it raises is a failure.
# Its docstring is its title. The slowest comes last, to take the time that is left.
SECTIONS = [kernel_correctness, decode_speed, prefill_speed, sampling_speed, graph_replay, engines, compute_sanitizer]


def run_section(section, machine):
    try:
        if machine.seconds_left() < 10:
            raise NotRunError("the time ran out")
        text = section(machine)
    except NotRunError as reason:
        return "not run", f"Not run: {str(reason).rstrip('.')}."
    except WrongResultError as error:
        return "FAILED", f"```\n{error}\n```"
    except Exception:
        return "FAILED", f"```\n{traceback.format_exc()}```"
    return "ran, and missed a target" if "**missed**" in text else "ran", text


def check(machine, sections, report):
    titles = [section.__doc__.splitlines()[0] for section in sections]
    results = dict.fromkeys(titles, ("not run", "Not run: the check ended before this section did."))

    heading = ["# GPU check", machine.describe()]

    def write():
        summary = table(["Section", "Result"], [(title, status) for title, (status, _) in results.items()])
        bodies = [f"## {title}\n\n{text}" for title, (_, text) in results.items()]
        report.write_text("\n\n".join([*heading, summary, *bodies]) + "\n", encoding="utf-8")

    # Written after every section, so that a crash leaves neither nothing nor an older run's report.
    report.parent.mkdir(parents=True, exist_ok=True)
    write()
    for title, section in zip(titles, sections, strict=True):
        start = time.monotonic()
        status, text = results[title] = run_section(section, machine)
        print(f"{title}: {text if status == 'not run' else status} ({time.monotonic() - start:.0f} s)", flush=True)
        write()
    print(f"The report is {report}")
    return int(any(status == "FAILED" for status, _ in results.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.md"))
    sys.exit(check(Machine(), SECTIONS, parser.parse_args().report))
