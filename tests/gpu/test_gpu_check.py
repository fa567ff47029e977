"""The runtime's sections of `make gpu-check`, over the stand-ins."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import runtime
from benchmarks.gpu.machine import NotRunError
from tests.families import family
from twostroke.runtime.backends.tensorrt import library

MACHINE = SimpleNamespace(library=None, torch=torch)


def test_graph_replay(gpu, monkeypatch):
    monkeypatch.setattr(runtime, "Kernels", lambda _: library.load_tensorrt().use_kernels(90))
    assert "were right" in runtime.graph_replay(MACHINE)
    assert gpu.driver.replays == 20


@pytest.mark.full
def test_engines(gpu):
    assert "twostroke, native" in runtime.engines(MACHINE, family("gpt2").config, batch=2, prompt=5, new=3)


@pytest.mark.parametrize("section", [runtime.graph_replay, runtime.engines])
def test_without_a_gpu_they_are_not_run(section):
    with pytest.raises(NotRunError, match="pycuda"):
        section(MACHINE)
