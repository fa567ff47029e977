"""What `make gpu-check` keeps when a section goes wrong. The functions that take a machine are its sections here."""

import os
import pkgutil
import resource
import signal
import time
from pathlib import Path

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import runner
from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Machine, NotRunError, against_target
from benchmarks.gpu.runner import Section
from benchmarks.gpu.section import run_cases


def sound(_):
    yield "slow", lambda: against_target(0.5, 0.9)
    yield "quick", lambda: None


def wrong(_):
    yield "first", lambda: require(False, "it is 3")
    yield "second", lambda: None


def crashing(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    yield "before", lambda: "7 us"
    yield "the crash", lambda: os.kill(os.getpid(), signal.SIGSEGV)


def hanging(_):
    yield "the hang", lambda: time.sleep(600)


def lacking(_):
    import a_package_that_is_not_there  # noqa: F401


def watching(_):
    """It ends only once the report holds what it has printed."""

    def wait():
        while "running: waiting" not in Path(os.environ["REPORT"]).read_text():
            time.sleep(0.01)

    yield "waiting", wait


def section(function, seconds=60, **options):
    return Section(function.__name__, f"{__name__}:{function.__name__}", seconds, **options)


@pytest.fixture
def run(tmp_path, monkeypatch):
    report = tmp_path / "report.md"
    monkeypatch.setenv("REPORT", str(report))
    return lambda *sections, seconds=300, only="": (runner.check(sections, report, seconds, only), report.read_text())


def test_a_crash_or_a_wrong_result_loses_nothing_else(run, capsys):
    status, report = run(section(crashing), section(wrong), section(hanging, after="wrong"), section(watching))
    assert status == 1
    assert "ok: before: 7 us" in report
    assert "the section crashed (Segmentation fault). It had last started the crash" in report
    assert "FAILED: first: it is 3\nrunning: second\nok: second" in report
    assert "| hanging | not run |" in report
    assert "| watching | passed |" in report
    assert report in capsys.readouterr().out


def test_a_hang_is_stopped_and_the_next_section_runs(run):
    status, report = run(section(hanging, 2), section(sound))
    assert status == 1
    assert "was stopped after 2 s" in report
    assert "| sound | passed | 1 | 1 | 0 |" in report


def test_a_missed_target_passes_but_only_if_something_ran_on_a_gpu(run):
    status, report = run(section(sound), only="slow")
    assert (status, "missed: slow: 0.50 (target 0.9 MISSED)" in report, "quick" in report) == (0, True, False)
    status, report = run(section(sound, on_gpu=False), section(lacking))
    assert status == 1
    assert "not run: a_package_that_is_not_there is not installed" in report
    assert "nothing ran on a GPU" in report


def test_running_out_of_time_is_reported_and_is_no_hang(run, monkeypatch):
    assert "not run: the time ran out" in run(section(sound), seconds=1)[1]
    monkeypatch.setattr(runner, "_LEAST_SECONDS", 0)
    assert "not run: the section was stopped" in run(section(hanging), seconds=0.2)[1]
    with pytest.raises(NotRunError, match="before slow"):
        run_cases(Machine(0), sound(None))


def test_a_section_gives_up_once_every_case_raises(capsys):
    with pytest.raises(NotRunError, match="the last 5 raised"):
        run_cases(Machine(60), [("broken", lambda: 1 / 0)] * 9)
    assert capsys.readouterr().out.count("FAILED: broken: ZeroDivisionError") == 5


def test_every_section_exists_and_the_whole_fits_in_ten_minutes():
    assert all(callable(pkgutil.resolve_name(each.function)) for each in command.SECTIONS)
    assert command.SECONDS <= 570


def test_without_a_gpu_the_command_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("sys.argv", ["gpu-check", "kernels", "--report", str(tmp_path / "report.md")])
    assert command.main() == 1
    report = (tmp_path / "report.md").read_text()
    assert "sees no GPU" in report
    assert report.count("| not run |") == 2
    assert "nothing ran on a GPU" in report
