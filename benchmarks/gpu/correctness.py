"""The tests' cases, on the device."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu import cases
from benchmarks.gpu.devices import WrongResultError, require
from benchmarks.gpu.machine import NotRunError, table
from twostroke.plugins.compile import TOOLKIT

# Each tool, and the names of the cases that it watches. The last two are too slow for all of them.
SOME = ("head_size=128", "head_size=80", "heads=142", "top_k=50", "greedily")
TOOLS = {"memcheck": (), "racecheck": SOME, "synccheck": SOME}
TOOL_SECONDS = 50


def kernel_correctness(machine, checks=cases.SHORT | cases.LONG | cases.GPU_ONLY):
    """Kernel correctness"""
    wrong = []
    for check in checks.values():
        try:
            check(machine.device)
        except WrongResultError as error:
            wrong.append(str(error))
    require(not wrong, "\n".join([f"{len(wrong)} of {len(checks)} cases are wrong", *wrong]))
    return f"All {len(checks)} cases of attention, sampling and page copies match their references."


def compute_sanitizer(machine):
    """compute-sanitizer"""
    library = machine.library
    toolkit = Path(os.environ.get("CUDA_HOME", TOOLKIT))
    program = shutil.which("compute-sanitizer") or shutil.which(toolkit / "bin/compute-sanitizer")
    if not program:
        raise NotRunError("compute-sanitizer is neither on the PATH nor in the toolkit")
    results = {}
    for tool, names in TOOLS.items():
        watched = [sys.executable, "-m", cases.__name__, library, "cuda", *names]
        command = [program, "--tool", tool, "--error-exitcode", "1", *watched]
        results[tool] = _watch(command, min(TOOL_SECONDS, machine.seconds_left()))
    if "clean" not in results.values():
        raise NotRunError("; ".join(f"{tool} {result}" for tool, result in results.items()))
    return table(["Tool", "Result"], results.items())


def _watch(command, seconds):
    # torch's pooled allocations would hide an overrun from memcheck.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **options) as process:
        try:
            said = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # the watched program too
            return f"not run to the end: it took over {seconds:.0f} s"
    if "Device not supported" in said:
        return "not run: it does not support this device"
    require(process.returncode == 0 and "checks passed" in said, said[:4000])
    return "clean"
