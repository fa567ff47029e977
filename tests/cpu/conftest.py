import subprocess

import pytest

from tests.cpu.faults import FAULTS, plant_faults
from twostroke.cpu_kernels import build, library


@pytest.fixture(scope="session", autouse=True)
def _needs_avx2():
    if not library.runnable_sets():
        pytest.skip("the kernels need an x86-64 CPU with AVX2")


@pytest.fixture(params=build.INSTRUCTION_SETS, ids=lambda each: each[-1])
def instructions(request, monkeypatch):
    """The kernels are compiled for each instruction set in turn."""
    if request.param not in library.runnable_sets():
        pytest.skip(f"this CPU has no {request.param[-1]}")
    monkeypatch.setattr(library, "runnable_sets", lambda: [request.param])


@pytest.fixture(scope="session")
def faulty_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    plant_faults(folder)
    *_, avx2 = build.INSTRUCTION_SETS
    subprocess.run(["c++", *build._flags(avx2), "-O1", "planted.cpp", "-o", "faulty.so"], cwd=folder, check=True)
    return folder / "faulty.so"


@pytest.fixture
def library_with(faulty_build, monkeypatch):
    """Gives the real kernels with that fault, or with none."""

    def choose(fault):
        monkeypatch.setenv("PLANTED_FAULT", str(FAULTS.index(fault) if fault else -1))
        return faulty_build

    return choose
