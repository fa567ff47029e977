"""`make gpu-check`, with the host build and torch's CPU tensors where the GPU would be."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import cases, correctness, speed
from benchmarks.gpu.__main__ import SECTIONS, check
from benchmarks.gpu.devices import Torch, WrongResultError
from benchmarks.gpu.machine import Machine, NotRunError
from tests.kernels.host import host_library


class Emulated(Machine):
    def __init__(self):
        super().__init__()
        self.torch, self.library = torch, host_library()
        self.device = Torch(self.library, "cpu")

    def describe(self):
        return "The host build."

    def microseconds(self, work):
        work()
        return 1.0


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(speed, "SHAPES", {"grouped": (4, 2, 32), "plain": (2, 2, 32)})
    return Emulated()


def few_cases(machine):
    """Some cases"""
    return correctness.kernel_correctness(machine, dict(list(cases.SHORT.items())[::-9]))


def test_without_a_gpu_nothing_is_reported_as_run(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--report", tmp_path / "report.md"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    report = (tmp_path / "report.md").read_text()
    assert report.count("| not run |") == report.count("Not run: ") == len(SECTIONS)


def test_a_wrong_result_fails_the_check(machine, tmp_path):
    report = tmp_path / "report.md"
    assert check(machine, [few_cases], report) == 0
    assert "| Some cases | ran |" in report.read_text()
    machine.device.launch = lambda call: None
    assert check(machine, [few_cases], report) == 1
    assert "| Some cases | FAILED |" in report.read_text()


@pytest.mark.parametrize(
    ("section", "sizes", "verdict"),
    [
        (speed.decode_speed, ([1, 3], [160], 64), "1.00 (met)"),
        (speed.prefill_speed, ([48],), "1.00 (met)"),
        (speed.sampling_speed, ([500], [2]), "1.00 (**missed**)"),
    ],
)
def test_a_speed_section_checks_what_it_times(machine, section, sizes, verdict):
    assert verdict in section(machine, *sizes)
    machine.device.launch = lambda call: None
    with pytest.raises(WrongResultError):
        section(machine, *sizes)


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("echo 9 checks passed", None),
        ("echo 9 checks passed; echo Invalid read; exit 1", WrongResultError),
        ("echo Device not supported; exit 1", NotRunError),
        ("/bin/sleep 60", NotRunError),
    ],
)
def test_compute_sanitizers_verdict_is_passed_on(machine, tmp_path, monkeypatch, script, error):
    mock = tmp_path / "compute-sanitizer"
    mock.write_text(f"#!/bin/sh\n{script}\n")
    mock.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if "sleep" in script:
        monkeypatch.setattr(correctness, "TOOL_SECONDS", 0.05)
    if error is None:
        assert correctness.compute_sanitizer(machine).count("clean") == len(correctness.TOOLS)
    else:
        with pytest.raises(error):
            correctness.compute_sanitizer(machine)
