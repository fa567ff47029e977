import sys

import pytest

from twostroke import progress
from twostroke.progress import Progress


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    return now


def test_a_log_gets_the_time_left_by_the_cost_of_what_remains(clock, capsys):
    for seconds in Progress().track("rounding", [20, 1, 59], cost=float):
        clock[0] += seconds
    assert capsys.readouterr().err.splitlines() == ["[   0 s] rounding", "[  20 s] rounding: 25%, 01:00 left"]


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(progress, "_BAR_DELAY", 0)
    assert list(Progress().track("rounding", "ab")) == ["a", "b"]
    assert "\rrounding   0% |" in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [False, True])
def test_hidden_progress_says_nothing(terminal, clock, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with Progress(shown=False).stage("rounding", 2) as advance:
        clock[0] += 100
        advance(1)
    assert not capsys.readouterr().err
