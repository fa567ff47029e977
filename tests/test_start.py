"""What a load does before the first token, and what it leaves until it is needed."""

import os

import pytest

from tests.helpers import python
from twostroke.errors import TwostrokeError
from twostroke.runtime import cores

SLOW_IMPORTS = ["asyncio", "importlib.metadata", "jinja2", "joblib", "llguidance", "onnx", "onnx_ir", "polygraphy"]


def test_generating_from_text_needs_none_of_the_slow_imports(exported):
    code = "import twostroke; print(len(twostroke.load(sys.argv[1]).generate('a', max_new_tokens=1).token_ids))"
    assert python(code, exported()).stdout == "1\n"  # the first load rewrites the graph, with onnx
    run = python(code, exported(), without=SLOW_IMPORTS)
    assert run.stdout == "1\n", run.stderr


@pytest.fixture
def machine_of(tmp_path, monkeypatch):
    """Four cores, of two hardware threads each."""
    monkeypatch.delenv(cores.THREADS_VARIABLE, raising=False)
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)

    def make(mask, files):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
        siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
        for name, text in (siblings | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return make


@pytest.mark.parametrize(
    ("mask", "files", "expected"),
    [
        (range(8), {}, 4),
        ([0, 4, 1], {}, 2),
        ([8, 9, 10], {}, 3),  # whose topology is unknown
        (range(8), {"cpu.max": "max 100000"}, 4),
        (range(8), {"cpu.max": "150000 100000"}, 2),
        (range(8), {"cpu.max": "600000 100000"}, 4),
        (range(8), {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 4),
        (range(8), {"cpu/cpu.cfs_quota_us": 20000, "cpu/cpu.cfs_period_us": 100000}, 1),
    ],
)
def test_the_default_threads_follow_the_cores_the_mask_and_the_quota(machine_of, mask, files, expected):
    machine_of(mask, files)
    assert cores.usable_cores() == expected


def test_the_environment_may_set_the_default_threads(monkeypatch):
    monkeypatch.setenv(cores.THREADS_VARIABLE, "7")
    assert cores.usable_cores() == 7
    for wrong in "0", "-1", "two", "5000":
        monkeypatch.setenv(cores.THREADS_VARIABLE, wrong)
        with pytest.raises(TwostrokeError, match="TWOSTROKE_THREADS must be a number from 1"):
            cores.usable_cores()
