import ctypes
import subprocess

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from benchmarks.gpu.attention_cases import (
    CASES,
    GPU_CASES,
    HEAD_SIZES,
    LONG_CASES,
    Case,
    Problem,
    decode,
    narrow,
    widen,
)
from benchmarks.gpu.devices import WrongResultError
from tests.kernels.host import BUILDS, COMPILER
from twostroke.errors import TwostrokeError
from twostroke.exporter.lowering.paged_attention import definition, with_sinks

DTYPES = ["fp32", "fp16", "bf16"]


@pytest.mark.parametrize(
    "case", [*CASES, *LONG_CASES, *(pytest.param(case, marks=pytest.mark.full) for case in GPU_CASES)], ids=str
)
def test_matches_float64_and_writes_only_the_new_slots(host, case):
    Problem(case).check(host)


@pytest.mark.parametrize("case", [each for each in CASES + LONG_CASES if each.dtype == "bf16" and each.cached], ids=str)
def test_a_block_may_take_several_pieces(host, monkeypatch, case):
    monkeypatch.setenv("SHIM_PROCESSORS", "1")
    Problem(case).check(host)


@pytest.mark.parametrize("seed", range(20))
def test_any_batch_may_be_cut_anywhere(host, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setenv("SHIM_PROCESSORS", str(random.choice([1, 2, 5, 132])))
    sequences = random.choice([1, 2, 5, 40])
    new = random.choice([1, 1, 2, 5, 6, 43, 90], sequences)
    cached = random.choice([0, 1, 63, 64, 65, 127, 200, 500], sequences)
    window = random.choice([0, 0, 64, 150])
    Problem(Case(tuple(new), tuple(cached), heads=3, window=window)).check(host)


def test_each_case_has_its_own_name():
    """`make gpu-check` keeps them by name, and long names are cut short."""
    cases = CASES + LONG_CASES + GPU_CASES
    assert len(set(map(str, cases))) == len(cases)


def node_of(problem):
    """The inputs and attributes of the node that means the same as this call."""
    case = problem.case
    has_cache = case.cached is not None
    feeds = {name: getattr(problem, name) for name in ("query", "key", "value", "query_offsets")}
    if has_cache:
        feeds |= {name: getattr(problem, name) for name in ("key_cache", "value_cache", "cached_lengths")}
        feeds["page_table"] = problem.given_table()
    if case.sinks:
        feeds["sinks"] = problem.sinks
    fields = {"scale": problem.scale, "window": case.window, "softcap": case.softcap, "causal": int(case.causal)}
    return feeds, fields | {"cached": int(has_cache)}


def run_definition(problem):
    feeds, fields = node_of(problem)
    has_cache = fields["cached"]
    function = definition("paged_attention" if has_cache else "packed_attention")
    function = ir.serde.serialize_function(with_sinks(function) if problem.case.sinks else function)
    outputs = ["output", "present_key", "present_value"] if has_cache else ["output"]
    node = onnx.helper.make_node(function.name, feeds, outputs, domain=function.domain, **fields)

    def value(name, like):
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(like.dtype), None)

    inputs = [value(*each) for each in feeds.items()]
    graph = onnx.helper.make_graph([node], "op", inputs, [value(name, problem.query) for name in outputs])
    opsets = [*function.opset_import, onnx.helper.make_opsetid(function.domain, 1)]
    model = onnx.helper.make_model(graph, functions=[function], opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


@pytest.mark.parametrize(
    "case", [each for each in CASES if each.dtype == "fp32" and each.cached and each.heads < 20], ids=str
)
def test_matches_the_ops_function_body(host, case):
    problem = Problem(case)
    ours, (output, keys, values) = problem.run(host), run_definition(problem)
    np.testing.assert_allclose(ours["output"], output, rtol=0, atol=2e-5, equal_nan=False)
    np.testing.assert_array_equal(ours["key_cache"], keys)
    np.testing.assert_array_equal(ours["value_cache"], values)


@pytest.mark.parametrize("case", [each for each in CASES if each.dtype == "fp32" and not each.cached], ids=str)
def test_the_function_body_without_a_cache_matches_float64(case):
    problem = Problem(case)
    problem.check_output(run_definition(problem)[0])


@pytest.mark.parametrize("window", [1, 16, 40])
@pytest.mark.parametrize(("runner", "dtype"), [("kernels", "fp32"), ("kernels", "bf16"), ("function body", "fp32")])
def test_the_pages_before_a_window_may_hold_anything(host, runner, dtype, window):
    """Both kernels, with windows that begin on the last slot of a page, on its first and on its second."""
    first_keys = (15, 16, 17, 79, 80, 81)
    problem = Problem(Case((1, 1, 2, 20, 20, 9), tuple(key + window - 1 for key in first_keys), dtype, window=window))
    nan_page = problem.stray_page
    assert (problem.given_table() != problem.page_table).sum() == sum(key // 16 for key in first_keys)
    outputs = []
    for page in None, nan_page, problem.page_table[0, 0]:
        problem.stray_page = page
        outputs.append(problem.run(host)["output"] if runner == "kernels" else run_definition(problem)[0])
    problem.check_output(outputs[0])
    assert outputs[0].tobytes() == outputs[1].tobytes() == outputs[2].tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("new", "cached"), [((1, 1, 1), (5, 200, 140)), ((5, 9, 1), (3, 20, 7)), ((5, 9, 1), None)], ids=str
)
def test_one_sequences_nan_reaches_no_other(host, dtype, new, cached):
    problem = Problem(Case(new, cached, dtype, causal=cached is not None))
    spoilt = np.repeat([False, True, False], new)
    for packed in problem.query, problem.key, problem.value:
        packed[spoilt] = narrow(np.float32([np.nan]), dtype)
    output = problem.run(host)["output"]
    problem.check_output(output, ~spoilt)
    assert np.isnan(widen(output[spoilt])).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_filler_rows_may_share_a_page(host, dtype):
    problem = Problem(decode(150, 0, 0, 0, dtype=dtype))
    problem.page_table[1:] = problem.page_table[1, 0]
    problem.check_output(problem.run(host)["output"])


@pytest.mark.parametrize("case", [decode(300, scale=1.0), Case((70,), (130,), scale=1.0)], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_may_pass_the_range_of_fp16(host, case, sign):
    problem = Problem(case)
    problem.query[:] = 64 * sign
    problem.key[:] = 64
    problem.key_cache[problem.slots(0, 0, case.cached[0])] = 64
    problem.check(host)


@pytest.mark.parametrize("case", [decode(300, dtype="bf16"), Case((70,), (130,), "fp32")], ids=str)
@pytest.mark.parametrize("size", [2.0**16, -(2.0**16), 2.0**58, -(2.0**58)])
def test_scores_may_be_nearly_as_large_as_fp32_holds(host, case, size):
    problem = Problem(case)
    problem.query[:] = narrow(np.float32([size]), case.dtype)
    problem.key[:] = narrow(np.float32([abs(size)]), case.dtype)
    problem.key_cache[problem.slots(0, 0, case.cached[0])] = problem.key[0]
    problem.check(host)


def test_the_emulation_fuses_products_and_sums_as_nvcc_does(tmp_path):
    source = 'extern "C" [[gnu::visibility("default")]] float rest(float a, float b, float c) { return a * b - c; }'
    command = [*COMPILER, *BUILDS[None][0], "-shared", "-xc++", "-", "-o", tmp_path / "rest.so"]
    subprocess.run(command, input=source, text=True, check=True)
    rest = ctypes.CDLL(str(tmp_path / "rest.so")).rest
    rest.argtypes = [ctypes.c_float] * 3
    rest.restype = ctypes.c_float
    assert rest(4097, 4097, np.float32(4097**2)) == 1


@pytest.mark.parametrize("fault", ["window", "scale", "sinks", "nan"])
def test_the_comparison_can_fail(host, fault):
    problem = Problem(Case((20,), (30,), "bf16", window=24, sinks=4.0))
    call, buffers = problem.stage(host)
    if fault == "sinks":
        call.sinks = None
    call.window += fault == "window"
    call.scale *= 1.02 if fault == "scale" else 1
    host.launch(call)
    output = buffers["output"].read()
    if fault == "nan":
        output[3, 1, 5] = 0x7FC0
    with pytest.raises(WrongResultError):
        problem.check_output(output)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("head_size", 48, "head size"),
        ("dtype", 3, "data type"),
        ("kv_heads", 3, "multiple"),
        ("kv_heads", 0, "count"),
        ("sequences", 3, "count"),
        ("tokens", 2**30, "count"),
        ("page_size", 0, "count"),
        ("table_width", 2**30, "count"),
        ("window", -1, "window"),
        ("scale", float("nan"), "scale"),
        ("softcap", -1.0, "softcap"),
        ("query", 8, "misaligned"),
        ("sinks", 1, "misaligned"),
        ("value_cache", None, "null"),
        ("page_table", None, "null"),
        ("workspace", None, "null"),
    ],
)
def test_a_bad_call_is_refused(host, field, value, message):
    call, _buffers = Problem(decode(1, 2)).stage(host)
    setattr(call, field, value)
    with pytest.raises(TwostrokeError, match=message):
        host.launch(call)


def test_a_workspace_serves_any_smaller_batch(host):
    sizes = [host.kernels.attention_workspace(sequences, 32, 128) for sequences in range(1, 2000)]
    assert sizes == sorted(sizes)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_a_workspace_stays_small(host, head_size):
    assert host.kernels.attention_workspace(4096, 128, head_size) < 41 * 2**20
