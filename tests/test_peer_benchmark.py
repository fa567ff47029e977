"""The arithmetic and the guards of the benchmark beside other engines, on made-up times."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.peers import measure, report, results
from benchmarks.peers.plan import CONTESTS, OURS, Entrant
from benchmarks.peers.results import Loaded, Timed

BY_NAME = {contest.name: contest for contest in CONTESTS}


@pytest.fixture(autouse=True)
def own_results(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "FOLDER", tmp_path)


def timed(times, bandwidth=1e9):
    """From each entrant's prefill and decode milliseconds."""
    phases = enumerate(("prefill", "decode"))
    return Timed("abc", {phase: {name: [ms[i]] for name, ms in times.items()} for i, phase in phases}, [bandwidth])


def test_each_phase_is_over_its_fastest_setting_that_counts():
    times = {OURS: (100, 10), "llama.cpp F16": (200, 12), "llama.cpp BF16": (80, 15), "OpenVINO defaults": (1, 1)}
    results.save(timed(times), "135m-fp32", "1x128")
    assert {each.phase: each.ratio for each in report.saved_outcomes()} == {"prefill": 0.8, "decode": 1.2}


def test_the_report_opens_with_the_targets(capsys):
    results.save(timed({OURS: (100, 10), "llama.cpp Q8_0": (200, 10)}), "gpt2-int8", "1x128")
    results.save(timed({OURS: (100, 10), "llama.cpp Q8_0": (1, 40)}), "gpt2-int8", "1x128-top-p")
    results.save(timed({OURS: (100, 10), "llama.cpp Q8_0": (50, 21)}), "gpt2-int8", "8x128")
    starts = {OURS: [3.0], "llama.cpp Q8_0": [1.0]}
    results.save(Loaded(start_seconds=starts, step_bytes=8_000_000), "gpt2-int8")
    results.save({"fp32": [1.0, 4.0]}, "encoders")
    report.print_all(report.saved_outcomes())
    assert capsys.readouterr().out.splitlines()[2:11] == [
        "| Decode, batch 1, prompt 128, × the fastest peer | 2.00 | 1.45 | met |",
        "| Decode, batch 8, × the fastest peer | 2.10 | 2.20 | missed |",
        "| Decode, batch 1, longer prompts, × the fastest peer |  |  |  |",
        "| Prefill, × the fastest peer | 1.00 | 1.60 | missed |",
        "| The worst cell (GPT-2 int8, prefill, 8 × 128) | 0.50 | 1.00 | missed |",
        "| Quantized decode, share of the bandwidth | 80% | 75% | met |",
        "| Encoders in fp32, × CTranslate2 | 2.00 | 1.25 | met |",
        "| Encoders in int8, × CTranslate2 |  | 1.25 | not measured |",
        "| Start to first token over llama.cpp's, at worst | 3.00 | at most 2.00 | missed |",
    ]


def test_a_peer_keeps_its_rounds_while_it_is_close_in_either_phase():
    times = {"prefills": (100, 90), "decodes": (900, 10), "close": (900, 12), "behind": (130, 13)}
    assert measure.still_close(timed(times), list(times)) == ["prefills", "decodes", "close"]


@pytest.mark.parametrize(("error", "passes"), [(0.01, True), (0.2, False), (np.nan, False)])
def test_answers_that_are_not_the_models_are_not_timed(monkeypatch, error, passes):
    monkeypatch.setattr(measure, "reference_of", lambda model: ([1, 2, 3], [-1.0, -2.0]))
    worker = SimpleNamespace(call=lambda *_: np.array([-1 + error, -2 - error]), peak_mb=lambda: 1)
    failure = measure._check(BY_NAME["135m-fp32"], Entrant("llama.cpp"), worker, Loaded())
    assert (failure is None) == passes
