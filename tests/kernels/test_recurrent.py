import re
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from benchmarks.gpu import recurrent_speed
from benchmarks.gpu.devices import WrongResultError
from benchmarks.gpu.recurrent_cases import CASES, GPU_CASES, MAMBA_1, MAMBA_2, SHAPES, ConvCase, DeltaCase
from tests.kernels.host import watch
from tests.kernels.test_compile import dump, library  # noqa: F401 (a fixture)
from tests.kernels.test_gpu_check import machine  # noqa: F401 (a fixture)
from twostroke.errors import TwostrokeError
from twostroke.exporter.lowering.paged_attention import definition

ONE_OF_EACH = [ConvCase((5, 2), "fp32"), DeltaCase((5, 2), "fp32", heads=4, key_heads=2, by_channel=True)]
REAL_SHAPES = [replace(case, new=(1, 2) if max(case.new) > 1 else (1, 1)) for case in GPU_CASES]


def model_of(problem):
    """A graph of the one node that means the same as this call."""
    outputs = {"output": problem.output, "present": problem.inputs["state"]}
    attributes = problem.attributes | {"plugin_namespace": "twostroke", "plugin_version": "1"}
    node = onnx.helper.make_node(problem.name, problem.inputs, outputs, domain="twostroke", **attributes)

    def described(arrays):
        for name, array in arrays.items():
            kind = ir.DataType.BFLOAT16 if array.dtype == np.uint16 else ir.DataType.from_numpy(array.dtype)
            yield onnx.helper.make_tensor_value_info(name, kind, [None, *array.shape[1:]])

    graph = onnx.helper.make_graph([node], "op", list(described(problem.inputs)), list(described(outputs)))
    function = ir.serde.serialize_function(definition(problem.definition))
    opsets = [*function.opset_import, onnx.helper.make_opsetid("twostroke", 1)]
    return onnx.helper.make_model(graph, functions=[function], opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(each, marks=pytest.mark.full) for each in REAL_SHAPES)], ids=str
)
def test_matches_float64_and_touches_no_other_slot(host, case):
    case.problem().check(host)


@pytest.mark.parametrize("case", [each for each in CASES if each.dtype != "bf16" and not each.skipped_slots], ids=str)
def test_the_function_body_matches_the_same_reference(case):
    problem = case.problem()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_of(problem).SerializeToString(), options)
    problem.check_results(*session.run(None, problem.inputs))


@pytest.mark.parametrize("case", [ConvCase((24,), dilation=2), DeltaCase((24,)), DeltaCase((24,), **MAMBA_1)], ids=str)
@pytest.mark.parametrize("cut", [1, 16, 23])
def test_a_sequence_in_two_calls_gives_the_same_bits(host, case, cut):
    whole = case.problem()
    expected, expected_state = whole.run(host)
    slots = [*whole.inputs["read_slots"], 0, *whole.inputs["write_slots"]]
    state = whole.inputs["state"]
    for turn, tokens in enumerate([slice(0, cut), slice(cut, 24)]):
        part = replace(case, new=(tokens.stop - tokens.start,)).problem()
        part.inputs |= {name: each[tokens] for name, each in whole.inputs.items() if len(each) == 24}
        part.inputs |= {name: whole.inputs[name] for name in ("weight", "bias") if name in whole.inputs}
        part.inputs |= {
            "state": state,
            "read_slots": np.int32([slots[turn]]),
            "write_slots": np.int32([slots[turn + 1]]),
        }
        output, state = part.run(host)
        np.testing.assert_array_equal(output, expected[tokens])
    np.testing.assert_array_equal(state[slots[2]], expected_state[slots[2]])


def test_the_convolution_finds_every_tokens_sequence_in_any_batch(host):
    random = np.random.default_rng(0)
    for _ in range(30):
        lengths = random.choice([1, 1, 2, 7, 8, 9, 16, 17, 25], random.integers(1, 8))
        ConvCase(tuple(lengths.tolist()), channels=1).problem().check(host)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=str)
def test_the_check_sees_a_small_error_anywhere(host, case):
    problem = case.problem()
    written = problem.inputs["write_slots"][1]
    read = problem.inputs["read_slots"][0]
    for result, row, words in (0, 6, "output errs"), (1, written, "final state"), (1, read, "none writes"):
        for error in 1e-4, np.nan:
            results = problem.run(host)
            results[result][row].flat[-1] += error
            with pytest.raises(WrongResultError, match=words):
                problem.check_results(*results)


@pytest.mark.full
@pytest.mark.parametrize("name", SHAPES)
def test_one_sequence_of_a_real_layer_has_a_block_for_nearly_every_processor_of_an_h100(host, name):
    problem = replace(SHAPES[name], new=(9,) if "convolution" in name else (2,)).problem()
    assert len(watch(lambda: problem.run(host))) >= 128


def test_the_state_moves_16_bytes_at_a_time(library):  # noqa: F811
    code = {name: text for name, text in dump(library, "--dump-sass").items() if re.search("delta_.*Lb1E", name)}
    assert len(code) == 2 * 3 * 4  # kernels, types, and layouts for multiples of 4
    for name, text in code.items():
        assert re.search(r"LDG\S*\.128", text), name
        assert re.search(r"STG\S*\.128", text), name


@pytest.mark.parametrize(
    ("case", "field", "value", "words"),
    [
        *((case, "dtype", 3, "data type") for case in ONE_OF_EACH),
        *((case, "tokens", 1, "out of range") for case in ONE_OF_EACH),
        *((case, name, None, "null") for case in ONE_OF_EACH for name in ("state", "write_slots", "output")),
        (ONE_OF_EACH[0], "channels", 0, "out of range"),
        (ONE_OF_EACH[0], "dilation", 0, "width and dilation"),
        (ONE_OF_EACH[0], "dilation", 2**30, "width and dilation"),
        (ONE_OF_EACH[1], "key_size", 260, "key size must be from 1 to 256"),
        (ONE_OF_EACH[1], "key_heads", 3, "multiple"),
        (ONE_OF_EACH[1], "decay_size", 2, "one decay"),
        (ONE_OF_EACH[1], "scale", np.nan, "scale"),
    ],
    ids=str,
)
def test_a_bad_call_is_refused(host, case, field, value, words):
    call, _buffers = case.problem().stage(host)
    setattr(call, field, value)
    with pytest.raises(TwostrokeError, match=words):
        host.launch(call)


def test_the_speed_section_checks_what_it_times(machine, monkeypatch):  # noqa: F811
    monkeypatch.setattr(recurrent_speed, "LARGE_STATE", 2000)
    monkeypatch.setattr(recurrent_speed, "MOST_POOLS", 3)
    sizes = {"conv": ConvCase((1,)), "scan": DeltaCase((1,), **MAMBA_2)}, {"decode": (1, 1), "mixed": (1, 3)}
    machine.microseconds = lambda *works: ([work() for work in works], 1.0)[1]
    figures = [case() for _, case in recurrent_speed.recurrent(machine, *sizes)]
    assert ["MISSED" in each for each in figures] == [False, True, False, False]
    assert "250 ns a token" in figures[-1]

    machine.microseconds = lambda *works: 1.0  # as if the graph had captured nothing
    for _, case in recurrent_speed.recurrent(machine, *sizes):
        with pytest.raises(WrongResultError):
            case()
