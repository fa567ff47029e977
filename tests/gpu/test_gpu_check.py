"""The runtime's sections of `make gpu-check`, over the stand-ins."""

from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest
import tensorrt_rtx as trt
import torch

from benchmarks.gpu import bundles, cpp, reference, replay
from benchmarks.gpu.machine import Machine, NotRunError
from benchmarks.gpu.runner import Section, check
from benchmarks.gpu.stand_in import engine, plugin_api
from benchmarks.gpu.step_time import Steps
from tests.families import family
from twostroke.runtime.backends.tensorrt import library
from twostroke.runtime.sampling import Choice, choose

REAL_RUNTIME = trt.Runtime  # the `machine` fixture replaces it for the rest of the run


@pytest.fixture
def host():
    machine = Machine(60)
    machine.torch, machine.where = torch, "cpu"
    return machine


def rehearse(function, folder):
    """The exit status, and the lines that give results."""
    status = check([Section("backend", f"tests.gpu.rehearsal:{function}", 600)], folder / "report.md", 600)
    lines = (folder / "report.md").read_text().splitlines()
    return status, [line for line in lines if line.startswith(("ok: ", "FAILED: ", "not run: "))]


def test_the_whole_backend_passes_and_each_planted_fault_fails_it(tmp_path):
    status, lines = rehearse("sound_and_faulty", tmp_path)
    assert [line.partition(",")[0] for line in lines] == ["ok: fp32"] * 9 + ["FAILED: planted"] * 7
    assert not [line for line in lines if "Error" in line], "a fault must be caught by the comparison"
    assert status == 1


@pytest.mark.full
@pytest.mark.parametrize(("function", "cases"), [("in_16_bits", 17), ("at_real_lengths", 9)])
def test_the_whole_backend_passes(tmp_path, function, cases):
    status, lines = rehearse(function, tmp_path)
    assert (status, [line[:3] for line in lines]) == (0, ["ok:"] * cases)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01}])
def test_rounding_excuses_a_near_tie_and_no_other_token(settings):
    random = np.random.default_rng(0)
    changed = excused = 0
    for seed in range(300):
        logits = random.standard_normal(2000, np.float32)
        choice = Choice([0], seed, **settings)
        expected = choose(logits.copy(), choice)
        rounded = choose(logits + random.uniform(-0.03, 0.03, len(logits)).astype(np.float32), choice)
        changed += rounded != expected
        assert reference._is_within_rounding(rounded, logits, choice, 0.03)
        other = int(np.argsort(-logits)[1 + seed % 20])
        excused += other != expected and reference._is_within_rounding(other, logits, choice, 1e-4)
    assert changed
    assert excused <= 3


def test_the_stand_in_offers_nothing_that_tensorrt_lacks():
    module = engine.module()
    pairs = [(module, trt), (module.Runtime, REAL_RUNTIME), (plugin_api.Registry, trt.IPluginRegistry)]
    for stand_in, real in *pairs, (engine.Engine, trt.ICudaEngine), (engine.Context, trt.IExecutionContext):
        assert {name for name in dir(stand_in) if not name.startswith("_")} <= set(dir(real))


def test_graph_replay(gpu, host):
    host.device = SimpleNamespace(kernels=library.load_tensorrt().use_kernels(90))
    ((_, case),) = replay.graph_replay(host)
    case()
    assert gpu.driver.replays == 20


@pytest.mark.full
@pytest.mark.parametrize(("section", "cases"), [(bundles.cuda_bundle, 1), (bundles.tensorrt_bundle, 2)])
def test_a_bundle_from_export_to_generation(gpu, host, section, cases):
    every = section(host, family("gpt2").config, Steps(batch=2, prompt=5, first=1, last=3))
    figures = [case() for name, case in every if "small" not in name]
    assert ["transformers" in each for each in figures] == [True] * cases


@pytest.mark.full
@pytest.mark.parametrize(
    ("section", "model_type"), [(bundles.cuda_bundle, "qwen3_5_text"), (bundles.tensorrt_bundle, "gpt_oss")]
)
def test_parity_of_a_model_with_other_layers(gpu, host, section, model_type):
    (figures,) = (case() for name, case in section(host, family("gpt2").config) if model_type in name)
    assert "on Stand-in, relative error" in figures


def test_the_cuda_section_says_what_onnxruntime_lacks(host, monkeypatch):
    with pytest.raises(NotRunError, match="no CUDA provider"):
        next(bundles.cuda_bundle(host))
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort, "__version__", "1.30.0")
    with pytest.raises(NotRunError, match=r"needs onnxruntime.*this is 1\.30\.0"):
        next(bundles.cuda_bundle(host))


def test_the_cpp_section_says_what_it_lacks(gpu, host, monkeypatch, tmp_path):
    monkeypatch.delenv("TENSORRT_ROOT", raising=False)
    with pytest.raises(NotRunError, match="TENSORRT_ROOT"):
        next(cpp.cpp_program(host))
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    monkeypatch.setattr(cpp, "ROOT", tmp_path)
    with pytest.raises(NotRunError, match="Run make cpp once"):
        next(cpp.cpp_program(host))
    monkeypatch.setattr(cpp, "DEPENDENCIES", ".")
    _, *cases = cpp.cpp_program(host)
    assert [check.args[1]["LD_LIBRARY_PATH"].count("tensorrt_rtx_libs") for _, check in cases] == [1, 1, 1]


def test_without_pycuda_a_section_is_not_run(host):
    with pytest.raises(NotRunError, match="pycuda"):
        next(replay.graph_replay(host))
