import pytest

from twostroke.cpu_kernels import build, library


@pytest.fixture(params=build.INSTRUCTION_SETS, ids=lambda each: each[-1])
def instructions(request, monkeypatch):
    """The kernels are compiled for each instruction set in turn."""
    if request.param not in library.runnable_sets():
        pytest.skip(f"this CPU has no {request.param[-1]}")
    monkeypatch.setattr(library, "runnable_sets", lambda: [request.param])
