"""The kernels compiled for this GPU, and the tests' cases on it."""

import os
import platform
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

from benchmarks.gpu import cases
from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Case, Machine, NotRunError
from twostroke.plugins.compile import find_nvcc

PACKAGES = ("torch", "transformers", "onnxruntime", "onnxruntime-gpu", "pycuda", "cuda-bindings", "numpy")
# Each tool, and the names of the cases that it watches. The last two are too slow for all of them.
SOME = ("head_size=128", "head_size=80", "heads=142", "top_k=50", "greedily", "width=288", "width=1184", "delta rule")
TOOLS = {"memcheck": (), "racecheck": SOME, "synccheck": SOME}
TOOL_SECONDS = 50


def compile_kernels(machine: Machine) -> Iterator[Case]:
    versions = [f"{name} {found.version}" for name in PACKAGES for found in metadata.distributions(name=name)]
    print(f"Python {platform.python_version()}, {', '.join(versions)}")
    cuda = machine.torch.cuda
    print(f"{cuda.get_device_name()}, sm_{machine.sm}, {machine.l2_bytes / 2**20:.0f} MiB of L2; nvcc is {find_nvcc()}")
    yield "compile the kernels", lambda: machine.library.name


def kernels(machine: Machine) -> Iterator[Case]:
    for name, check in (cases.SHORT | cases.GPU_ONLY | cases.LONG).items():
        yield name, partial(check, machine.device)


def compute_sanitizer(machine: Machine) -> Iterator[Case]:
    nvcc = find_nvcc()
    program = shutil.which("compute-sanitizer")
    if nvcc and not program:
        program = shutil.which("compute-sanitizer", path=nvcc.resolve().parent)
    if not program:
        raise NotRunError("compute-sanitizer is neither on the PATH nor beside nvcc")
    for tool, names in TOOLS.items():
        watched = [sys.executable, "-m", cases.__name__, str(machine.library), "cuda", *names]
        yield tool, partial(_watch, machine, [program, "--tool", tool, "--error-exitcode", "1", *watched])


def _watch(machine: Machine, command: list[str]) -> None:
    seconds = min(TOOL_SECONDS, machine.seconds_left())
    # torch's pooled allocations would hide an overrun from memcheck.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **options) as process:
        try:
            said = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired as error:
            os.killpg(process.pid, signal.SIGKILL)  # the watched program too
            findings = (error.output or b"").decode(errors="replace").replace("========= COMPUTE-SANITIZER", "")
            require("=========" not in findings or "Device not supported" in findings, findings[:4000])
            raise NotRunError(f"it found nothing in {seconds:.0f} s, and had not ended") from error
    if "Device not supported" in said:
        raise NotRunError("it does not support this device")
    require(process.returncode == 0 and "checks passed" in said, said[:4000])
