"""The cases under AddressSanitizer and ThreadSanitizer, and planted faults that show them at work."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.host import host_library
from twostroke.plugins.compile import KERNELS

DECODE = "new=(1,1,1,1),cached=(5,900,20,70),dtype=bf16"
PREFILL = "new=(45,3,7),cached=(0,70,140),"
# For each file with barriers, a case that passes them all.
WITNESSES = {
    "decode.cu": DECODE,
    "merge.cu": DECODE,
    "pieces.cuh": DECODE,
    "prefill.cu": PREFILL + "heads=6,kv_heads=2,head_size=64",
    "warp_attention.cuh": PREFILL + "dtype=fp32,heads=6,kv_heads=2,head_size=64",
    "sample.cu": "vocab=301, temperature=1.0, top_k=0, top_p=0.9",
    "select.cuh": "vocab=1153, temperature=1.3",
    "experts.cu": "experts tokens=70,",
    "experts_narrow.cu": "experts tokens=2,experts=3,",
    "experts_wide.cu": "experts tokens=9,choices=1,",
    "gated_delta.cu": "delta rule new=(20,),",
}
BARRIERS = [
    (path.name, number)
    for path in sorted(KERNELS.glob("*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line or "__syncwarp()" in line
]


def run(sanitizer, *names, program=("-m", "benchmarks.gpu.cases"), **faults):
    runtime = subprocess.check_output(["g++", f"-print-file-name=lib{sanitizer[0]}san.so"], text=True).strip()
    environment = {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "TSAN_OPTIONS": "halt_on_error=1",
        "OPENBLAS_NUM_THREADS": "1",
        # Races lie between the pieces that one block takes. Overruns lie where many blocks fill the workspace.
        "SHIM_PROCESSORS": "1" if sanitizer == "thread" else "132",
    }
    command = [sys.executable, *program, host_library(sanitizer), "host", *names]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=os.environ | environment | faults, capture_output=True, text=True)


@pytest.mark.full
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_the_kernels_are_clean(sanitizer):
    result = run(sanitizer)
    assert result.returncode == 0, result.stderr
    assert "checks passed" in result.stdout


@pytest.mark.parametrize("file", ["decode.cu", "prefill.cu", "sample.cu", "gated_delta.cu"])
def test_an_overrun_of_shared_memory_is_caught(file):
    result = run("address", WITNESSES[file], SHIM_SHORT_SHARED="16")
    # A write that only ends past the memory is not named an overflow, but is placed like one.
    assert re.search(r"is located \d+ bytes (to the right of|after) \d+-byte region", result.stderr), result.stderr


def test_an_overrun_of_global_memory_is_caught():
    program = """
import sys
from benchmarks.gpu.attention_cases import Case, Problem
from benchmarks.gpu.devices import Host
problem = Problem(Case((5,), (3,)))
problem.value = problem.value[:-1]
problem.run(Host(sys.argv[1]))
"""
    assert "heap-buffer-overflow" in run("address", program=("-c", program)).stderr


@pytest.mark.full
@pytest.mark.parametrize(("file", "line"), BARRIERS)
def test_a_removed_barrier_is_caught(file, line):
    result = run("thread", WITNESSES[file], SHIM_SKIP_BARRIER=f"{file}:{line}")
    # Where the barrier guards a pointer, the poison in its place faults before the race is complete.
    assert re.search("ThreadSanitizer: (data race|SEGV)", result.stderr), result.stderr
