"""Runs the checks that this machine allows, and writes one report. Exits with 1 if any failed, or none ran on a GPU."""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu.runner import Section, check

# In order of what they tell for their time. Each is a function from the Machine to its cases.
SECTIONS = [
    Section("compile", "benchmarks.gpu.correctness:compile_kernels", 300, on_gpu=False),
    Section("kernels", "benchmarks.gpu.correctness:kernels", 100, after="compile"),
    Section("replay", "benchmarks.gpu.replay:graph_replay", 40, after="compile"),
    Section("backend", "benchmarks.gpu.backend:whole_backend", 150, after="compile"),
    Section("decode", "benchmarks.gpu.attention_speed:decode", 90, after="compile"),
    Section("uneven", "benchmarks.gpu.attention_speed:uneven_decode", 70, after="compile"),
    Section("prefill", "benchmarks.gpu.attention_speed:prefill", 80, after="compile"),
    Section("sampling", "benchmarks.gpu.sampling_speed:sampling", 40, after="compile"),
    Section("experts", "benchmarks.gpu.experts_speed:experts", 40, after="compile"),
    Section("recurrent", "benchmarks.gpu.recurrent_speed:recurrent", 60, after="compile"),
    Section("cpu", "benchmarks.gpu.cpu:known_answers", 70, on_gpu=False),
    Section("cpu-threads", "benchmarks.gpu.cpu:thread_scaling", 60, on_gpu=False),
    Section("cuda", "benchmarks.gpu.bundles:cuda_bundle", 150),
    Section("tensorrt", "benchmarks.gpu.bundles:tensorrt_bundle", 400, after="compile"),
    Section("cpp", "benchmarks.gpu.cpp:cpp_program", 300, after="compile"),
    Section("sanitizer", "benchmarks.gpu.correctness:compute_sanitizer", 170, after="compile"),
]
SECONDS = 540  # for all of them


def chosen_sections(names: list[str]) -> list[Section]:
    """Those named and those that they need, or all."""
    needed = [section.after for section in SECTIONS if section.name in names]
    return [section for section in SECTIONS if not names or section.name in names + needed]


def main() -> int:
    known = [section.name for section in SECTIONS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(known)}; the default is all")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the cases whose names hold this")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time limit of the whole check")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.md"))
    arguments = parser.parse_args()
    for name in arguments.sections:
        if name not in known:
            parser.error(f"there is no section {name}. Choose among {', '.join(known)}.")

    sections = chosen_sections(arguments.sections)
    if arguments.sections:  # they have fewer others to leave time for
        stretch = max(1, arguments.seconds / sum(section.seconds for section in sections))
        sections = [section._replace(seconds=stretch * section.seconds) for section in sections]
    return check(sections, arguments.report, arguments.seconds, arguments.only)


if __name__ == "__main__":
    sys.exit(main())
