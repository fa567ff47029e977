"""The kernels' pool of threads, by itself, with more threads than cores."""

import subprocess
from pathlib import Path

import pytest

from twostroke.cpu_kernels import build


@pytest.mark.parametrize("flags", [[], pytest.param(["-fsanitize=thread"], marks=pytest.mark.full)], ids=str)
def test_each_task_is_done_once_whoever_sleeps_fails_overlaps_or_forks(tmp_path, flags):
    source = Path(__file__).with_name("threads.cpp")
    program = tmp_path / "threads"
    command = ["c++", "-std=c++17", "-O1", "-pthread", *flags, "-I", build.HERE / "src", source, "-o", program]
    subprocess.run(command, check=True)
    for threads in "1", "2", "5", "64":
        run = subprocess.run([program, threads], capture_output=True, text=True, timeout=100)
        assert (run.returncode, run.stderr) == (0, "")
