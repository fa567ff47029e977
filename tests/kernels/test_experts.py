import ctypes
import re
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from benchmarks.gpu import experts_cases
from benchmarks.gpu.attention_cases import narrow, widen
from benchmarks.gpu.devices import Torch, WrongResultError
from benchmarks.gpu.experts_cases import CASES, CLAMPED, GPU_CASES, LONG_CASES, WEIGHTS, Case, Problem
from tests.kernels.host import host_library
from tests.kernels.test_compile import dump, library  # noqa: F401 (a fixture)
from twostroke.errors import TwostrokeError
from twostroke.exporter.lowering.plugin_experts import definitions, pack_levels
from twostroke.plugins.binding import ACTIVATIONS

BOTH_KERNELS = [5, 40]  # tokens


@pytest.mark.parametrize(
    "case", [*CASES, *LONG_CASES, *(pytest.param(case, marks=pytest.mark.full) for case in GPU_CASES)], ids=str
)
def test_matches_float64_and_reads_no_unchosen_expert(host, case):
    Problem(case).check(host)


@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.parametrize(("tokens", "experts"), [(1, 6), (8, 2), (9, 40), (64, 2)])
def test_up_to_64_tokens_load_each_chosen_expert_once(host, tokens, experts, bits):
    problem = Problem(Case(tokens, bits=bits, experts=experts, width=256, inner=256))
    loaded = ctypes.c_int64.in_dll(ctypes.CDLL(host_library()), "shim_weight_bytes")
    loaded.value = 0
    problem.run(host)
    assert loaded.value == len(np.unique(problem.chosen)) * (problem.gate_up[0].nbytes + problem.down[0].nbytes)


def node_of(problem):
    """The inputs and attributes of the node that means the same as this call."""
    case = problem.case
    absent = np.zeros(1, problem.hidden.dtype)
    inputs = {name: getattr(problem, name, absent) for name in ("hidden", "chosen", *WEIGHTS)}
    attributes = {name: getattr(case, name) for name in ("bits", "block", "alpha", "beta", "limit")}
    return inputs, attributes | {"biased": int(case.biased), "activation": ACTIVATIONS[case.activation]}


def run_definition(problem):
    inputs, attributes = node_of(problem)
    node = onnx.helper.make_node("TwostrokeExperts", inputs, ["output"], domain="twostroke", **attributes)
    constants = [onnx.numpy_helper.from_array(inputs.pop(name), name) for name in WEIGHTS]
    described = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in (inputs | {"output": problem.output}).items()
    ]
    graph = onnx.helper.make_graph([node], "op", described[:-1], described[-1:], constants)
    functions = [ir.serde.serialize_function(each) for each in definitions()]
    model = onnx.helper.make_model(graph, functions=functions, opset_imports=functions[0].opset_import, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


@pytest.mark.parametrize("case", [each for each in CASES if each.dtype == "fp32"], ids=str)
def test_matches_the_ops_function_body(host, case):
    problem = Problem(case)
    np.testing.assert_allclose(problem.run(host), run_definition(problem), rtol=0, atol=2e-5, equal_nan=False)


@pytest.mark.parametrize("bits", [0, 8, 4])
def test_the_function_body_rounds_where_the_kernels_do(bits):
    problem = Problem(Case(6, "fp16", bits, **CLAMPED))
    problem.check_output(run_definition(problem))


def test_a_choice_that_names_no_expert_gives_nan_as_in_the_function_body(host):
    experts_cases.check_bad_choices(host)
    problem = Problem(Case(3, "fp32"))
    problem.chosen[:2, 0] = [-1, problem.case.experts]
    np.testing.assert_allclose(problem.run(host), run_definition(problem), rtol=0, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("bits", [4, 8])
def test_export_packs_levels_as_the_kernels_read_them(bits):
    levels = np.random.default_rng(0).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (9, 64), dtype=np.int8)
    np.testing.assert_array_equal(experts_cases.unpack_levels(pack_levels(levels, bits), bits), levels)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("tokens", BOTH_KERNELS)
@pytest.mark.parametrize("form", [CLAMPED, {"activation": "relu2"}], ids=["clamped", "relu2"])
def test_one_tokens_nan_passes_the_limits_and_reaches_no_other(host, dtype, tokens, form):
    problem = Problem(Case(tokens, dtype, **form))
    spoilt = np.arange(tokens) == 2
    problem.hidden[spoilt, -1] = narrow(np.float32([np.nan]), dtype)
    output = problem.run(host)
    problem.check_output(output, ~spoilt)
    assert np.isnan(widen(output[spoilt])).all()


@pytest.mark.parametrize("tokens", [8, 100])
def test_a_tokens_bits_do_not_depend_on_its_place(host, tokens):
    problem = Problem(Case(tokens, experts=3, width=264))
    forwards = problem.run(host)
    problem.hidden = problem.hidden[::-1]
    problem.chosen = problem.chosen[::-1]
    assert problem.run(host)[::-1].tobytes() == forwards.tobytes()


@pytest.mark.parametrize("tokens", BOTH_KERNELS)
def test_sums_may_pass_the_range_of_fp16(host, tokens):
    problem = Problem(Case(tokens, width=1024, inner=8))
    problem.hidden[:] = 64
    problem.gate_up[..., :512] = 64
    problem.gate_up[..., 512:] = -64
    assert not problem.run(host).any()


@pytest.mark.parametrize(
    ("field", "value"), [("alpha", 1.72), ("beta", 1.01), ("limit", 2.52), ("down_bias", None), ("activation", 1)]
)
def test_the_comparison_can_fail(host, field, value):
    problem = Problem(Case(5, "bf16", **CLAMPED))
    call, buffers = problem.stage(host)
    setattr(call, field, value)
    host.launch(call)
    with pytest.raises(WrongResultError):
        problem.check_output(buffers["output"].read())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": 3}, "data type"),
        ({"tokens": 0}, "count"),
        ({"tokens": 2**30}, "count"),
        ({"experts": 4097}, "4,096 experts"),
        ({"inner": 16}, "of the block"),
        ({"bits": 0, "width": 60}, "multiples of 8"),
        ({"bits": 2}, "4 or 8 bits"),
        ({"block": 16}, "from 32 up"),
        ({"block": 96}, "power of two"),
        ({"activation": 3}, "activation"),
        ({"alpha": float("nan")}, "finite"),
        ({"limit": -1.0}, "negative"),
        ({"hidden": 8}, "misaligned"),
        ({"down_bias": 1}, "misaligned"),
        ({"down_scales": None}, "null"),
        ({"workspace": None}, "null"),
    ],
    ids=str,
)
def test_a_bad_call_is_refused(host, changes, message):
    call, _buffers = Problem(Case(2, bits=4)).stage(host)
    for field, value in changes.items():
        setattr(call, field, value)
    with pytest.raises(TwostrokeError, match=message):
        host.launch(call)


def test_a_call_for_timing_is_checked_and_counts_the_chosen_experts_bytes():
    device = Torch(host_library(), "cpu")
    case = replace(experts_cases.SHAPES["Qwen3-30B-A3B"], bits=4, width=128, inner=64)
    calls, _buffers, size = experts_cases.stage_for_timing(device, case)
    assert len({ctypes.string_at(call.chosen, 4 * 8) for call in calls}) == 16
    assert size == 8 * 3 * 128 * 64 * (4 / 8 + 2 / 64)
    device.launch = lambda call: None
    with pytest.raises(WrongResultError):
        experts_cases.stage_for_timing(device, case)


def test_16_bit_products_are_on_the_tensor_cores_and_fp32_is_not(library):  # noqa: F811
    code = {name: text for name, text in dump(library, "--dump-sass").items() if "_tiles_kernel" in name}
    assert len(code) == 3 * 3 + 2 * 3  # types and widths of weights, for narrow tiles and for wide ones
    for name, text in code.items():
        expected = {"HMMA.16816.F32"} if "Fp16" in name else {"HMMA.16816.F32.BF16"} if "Bf16" in name else set()
        assert set(re.findall(r"\b[HIQ]MMA\.[\w.]+", text)) == expected, name
