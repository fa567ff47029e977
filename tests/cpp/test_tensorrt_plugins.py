"""Each C++ plugin's `enqueue`, called as TensorRT calls it, over the host build of the kernels and against float64."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import attention_cases, experts_cases
from tests.gpu.plugins import TRT
from tests.gpu.test_experts import FORMS
from tests.gpu.test_recurrent import DISTINCT, as_typed
from tests.kernels.host import host_library
from tests.kernels.test_attention import node_of as attention_node
from tests.kernels.test_experts import node_of as experts_node

# No two sizes are equal, and every attribute matters.
SIZES = {"heads": 6, "kv_heads": 2, "head_size": 64, "page_size": 8}
ATTENTION = [
    attention_cases.Case((21, 1, 3), (0, 70, 9), "fp16", **SIZES, window=24, softcap=5.0, scale=0.3),
    attention_cases.Case((1, 1, 1), (0, 37, 20), "bf16", **SIZES, sinks=6.0),
    attention_cases.Case((9, 4), (5, 16), "fp32", **SIZES),
    attention_cases.Case((1, 20, 7), None, "fp16", **SIZES, causal=False),
    attention_cases.Case((11, 2), None, "fp32", **SIZES, sinks=6.0),
]
Attribute = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_char_p)


class Dims(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("sizes", ctypes.c_int64 * 8))


class Tensor(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int32), ("dims", Dims), ("data", ctypes.c_void_p))


@pytest.fixture
def enqueue(tensorrt_root, plain, monkeypatch):
    """Runs a plugin, and gives what went wrong."""
    monkeypatch.setenv("STAND_IN_KERNELS", str(host_library()))
    run_plugin = ctypes.CDLL(plain.folder / "tests/stand_in/libone_plugin.so").run_plugin
    run_plugin.restype = ctypes.c_char_p
    assert "stand_in/libcuda" not in Path("/proc/self/maps").read_text()

    def run(name, attributes, inputs, outputs):
        arrays = [as_typed(np.ascontiguousarray(each)) for each in (*inputs, *outputs)]
        described = [Tensor(int(TRT[each.dtype]), (each.ndim, each.shape), each.ctypes.data) for each in arrays]
        attribute = Attribute(lambda field: attributes[field.decode()])
        return run_plugin(name.encode(), attribute, (Tensor * len(arrays))(*described), len(inputs))

    return run


@pytest.mark.parametrize("case", ATTENTION, ids=str)
@pytest.mark.parametrize("in_place", [True, False])
def test_attention(enqueue, case, in_place):
    problem = attention_cases.Problem(case)
    inputs, attributes = attention_node(problem)
    results = {"output": problem.output}
    for name in ("key_cache", "value_cache") if case.cached else ():
        inputs[name] = inputs[name].copy()
        results[name] = inputs[name] if in_place else np.zeros_like(inputs[name])
    name = "TwostrokeSinkAttention" if case.sinks else "TwostrokeAttention"
    assert enqueue(name, attributes, inputs.values(), results.values()) is None
    problem.check_results(results)


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_experts(enqueue, case):
    problem = experts_cases.Problem(case)
    inputs, attributes = experts_node(problem)
    assert enqueue("TwostrokeExperts", attributes, inputs.values(), [problem.output]) is None
    problem.check_output(problem.output)


@pytest.mark.parametrize("case", DISTINCT, ids=str)
def test_recurrent_layers(enqueue, case):
    problem = case.problem()
    outputs = [problem.output, np.zeros_like(problem.inputs["state"])]
    assert enqueue(problem.name, problem.attributes, problem.inputs.values(), outputs) is None
    problem.check_results(*outputs)


def test_a_call_that_the_kernel_refuses_fails_with_the_reason(enqueue):
    problem = attention_cases.Problem(attention_cases.Case((3,), None, head_size=48))
    inputs, attributes = attention_node(problem)
    said = enqueue("TwostrokeAttention", attributes, inputs.values(), [problem.output])
    assert said.startswith(b"TwostrokeAttention: the head size must be")
