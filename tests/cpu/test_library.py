"""Where the kernels are used, and what happens where they cannot be."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import twostroke
from tests.cpu.graphs import op_types, rewritten
from tests.families import EVERY_FAMILY, family
from tests.helpers import assert_close, edit_graph, python, tokens, torch_logits
from tests.test_encoders import MINILM
from twostroke.cpu_kernels import library
from twostroke.doctor import diagnosis

REPLACED = {
    "GroupQueryAttention": "Attention",
    "VarlenCausalConvWithState": "Convolution",
    "GatedDeltaNet": "DeltaRule",
    "MoE": "Experts",
}


def assert_right(bundle):
    with twostroke.load(bundle) as model:
        assert_close(model.forward(tokens(20)), torch_logits(family("llama"), tokens(20)))


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_every_family_runs_its_heavy_nodes_on_the_kernels(exported, name):
    file = exported(name) / "prefill.onnx"
    written = [node.op_type for node in ir.load(file).graph]
    left = op_types(file)
    for theirs, ours in REPLACED.items():
        assert left.count(ours) == written.count(theirs)
        assert theirs not in left
    assert "MatMul" not in left
    assert left.count("Gemm") == (name == "jamba")  # its time steps come from 8 inputs, and the kernel takes 16 or more


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_block_is_five_nodes(exported, name):
    left = [each for each in op_types(exported(name) / "prefill.onnx") if each != "Reshape"]  # of logit_indices
    first, second = (index for index, op_type in enumerate(left) if op_type == "Attention")
    assert left[first:second] == ["Attention", "Linear", "Linear", "Linear", "Linear"]


@pytest.mark.parametrize(("name", "lookups"), [("gpt2", 1), ("llama-yarn", 1), ("llama", 0)])
def test_a_tied_embedding_reads_its_heads_matrix(exported, name, lookups):
    assert op_types(exported(name) / "prefill.onnx").count("Lookup") == lookups


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("CXX", "no-such-c++", "there is no no-such-c++"),
        ("TWOSTROKE_CACHE", "~no-such-user/cache", "home directory"),
        ("CXX", "false", "could not compile"),
        ("TWOSTROKE_CACHE", "/dev/null/x", "cannot create"),
    ],
)
def test_without_the_kernels_the_answer_is_the_same_and_the_cause_is_given(
    exported, tmp_path, monkeypatch, setting, value, cause
):
    bundle = exported()
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path))
    monkeypatch.setenv(setting, value)
    with pytest.warns(UserWarning, match=cause):
        assert_right(bundle)
    assert cause in diagnosis()


@pytest.mark.filterwarnings("error:twostroke is running")
def test_compiled_kernels_need_no_compiler_and_can_be_switched_off(exported, monkeypatch):
    bundle, compiled = exported(), library.kernel_library()
    monkeypatch.setenv("CXX", "no-such-c++")
    assert library.kernel_library() == compiled
    monkeypatch.setenv(library.SWITCH, "0")
    assert rewritten(bundle / "prefill.onnx", ort.SessionOptions()) is None
    assert_right(bundle)


def test_a_bundle_cannot_call_the_kernels_itself(bundle):
    edit_graph(bundle, "prefill.onnx", lambda graph: setattr(graph[0], "domain", "twostroke.cpu"))
    with pytest.raises(twostroke.BundleError, match="no export writes"):
        twostroke.load(bundle)


def test_a_matrix_past_the_end_of_the_weights_file_is_refused(bundle):
    def move(graph):
        value = next(value for name, value in graph.initializers.items() if "down_proj" in name)
        old, end = value.const_value, (bundle / "weights.bin").stat().st_size
        value.const_value = ir.ExternalTensor(
            old.location, end - 64, old.length, old.dtype, shape=old.shape, name=old.name
        )

    edit_graph(bundle, "prefill.onnx", move)
    with pytest.raises(twostroke.BundleError, match="outside the weights file"):
        twostroke.load(bundle)


@pytest.mark.full
def test_the_kernels_pass_their_tests_under_the_address_sanitizer():
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    code = f"""
import sys, pytest, onnxruntime as ort
from {library.__name__.rpartition(".")[0]} import build
build.FLAGS += ("-fsanitize=address",)

class WithoutArena(ort.SessionOptions):  # so that each tensor is an allocation of its own
    def __init__(self):
        super().__init__()
        self.enable_cpu_mem_arena = self.enable_mem_pattern = False

ort.SessionOptions = WithoutArena
files = [f"tests/cpu/test_{{name}}.py" for name in ("linear", "attention", "recurrent", "experts", "chain")]
files.append("tests/cpu/test_norms_and_routing.py")
sys.exit(pytest.main(["-qxs", *files, "-k", "avx512_vnni or f16c or test_chain"]))
"""
    settings = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    run = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-3000:]


@pytest.mark.parametrize("switch", ["0", ""])
@pytest.mark.parametrize("name", ["llama", MINILM])
def test_load_uses_them(exported, name, switch):
    code = "import twostroke; twostroke.load(sys.argv[1]); print('cpu-kernels' in open('/proc/self/maps').read())"
    assert python(code, exported(name), env=os.environ | {library.SWITCH: switch}).stdout == f"{not switch}\n"


@pytest.mark.parametrize(("switch", "runs"), [("", 1), ("0", 2)])
def test_a_long_prompt_shares_a_run_with_short_ones_unless_they_would_be_padded(exported, monkeypatch, switch, runs):
    monkeypatch.setenv(library.SWITCH, switch)
    prompts = [tokens(160), *(tokens(1, seed) for seed in range(7))]
    with twostroke.load(exported()) as model:
        backend = model._engine.core.backend
        with mock.patch.object(backend, "_run", wraps=backend._run) as run, model.prefill(prompts) as state:
            assert_close(state.logits, np.stack([torch_logits(family("llama"), each)[-1] for each in prompts]))
    assert run.call_count == runs
