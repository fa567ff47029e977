"""The CPU kernels' sections of `make gpu-check`."""

from unittest import mock

import pytest

from benchmarks.gpu import cpu
from benchmarks.gpu.devices import WrongResultError


def test_each_build_is_tested_and_a_fault_is_passed_on(monkeypatch):
    fastest = cpu.runnable_sets()[:1]
    monkeypatch.setattr(cpu, "runnable_sets", lambda: fastest)
    ((_, case),) = cpu.known_answers(None)
    case()
    monkeypatch.setattr(cpu, "find_fault", lambda _: "failed its test of attention")
    with pytest.raises(WrongResultError, match="failed its test"):
        case()


def test_thread_scaling_runs_up_to_every_core_and_compares_the_answers(monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda: 3)
    monkeypatch.setattr(cpu, "_RUNS", 1)
    cases = [case for _, case in cpu.thread_scaling(None, width=64)]
    assert all(case().endswith("as fast on 3") for case in cases)

    def drifting(operator, weights, threads, time=cpu._time):
        found, seconds = time(operator, weights, threads)
        return found * (1 + threads / 1000), seconds

    with mock.patch.object(cpu, "_time", drifting), pytest.raises(WrongResultError, match="2 threads"):
        cases[0]()
