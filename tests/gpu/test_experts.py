"""The experts plugin, in real engines and through its own `enqueue`."""

import re
from dataclasses import asdict
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
import tensorrt_rtx as trt

import twostroke
from benchmarks.gpu.experts_cases import CLAMPED, Case, Problem
from tests.gpu import plugins
from tests.gpu.driver import STREAM
from tests.gpu.test_engines import builds_in
from tests.gpu.test_profiles import log  # noqa: F401 (a fixture)
from tests.kernels.test_experts import node_of
from tests.test_encoders import tiny
from tests.tiny import tiny_model
from twostroke.bundle.widen import widen
from twostroke.export import export_model
from twostroke.exporter.banks.activation import SWIGLU
from twostroke.exporter.lowering import plugin_experts
from twostroke.exporter.ops import Ops, tensor_value
from twostroke.exporter.weights import derive
from twostroke.parity import check
from twostroke.runtime.backends.tensorrt import library

LAYERS = 2


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "scheme"), [("fp16", "int4"), ("bf16", "int8"), ("fp32", "int4")])
def test_quantized_experts_are_plugin_layers_that_pass_parity(gpu, tmp_path, dtype, scheme):
    source = tiny_model("mixtral", num_local_experts=2, intermediate_size=192)  # no rounding can flip a route
    path = export_model(source, tmp_path, "tensorrt", dtype=dtype, quantize=scheme, progress=False)
    nodes = [node for node in ir.load(path / "decode.onnx").graph if node.op_type == "TwostrokeExperts"]
    assert [node.attributes["bits"].value for node in nodes] == [int(scheme[-1])] * LAYERS
    assert [build.plugin_layers for build in builds_in(gpu, twostroke.build(path)).values()] == [2 * LAYERS] * 2
    report = check(path)
    assert (report.backend, report.passed) == ("tensorrt on Stand-in", True)


def one_bank(experts, width, inner, bits=0):
    """A graph of one opaque node in bf16, lowered. Its weights are made only when it is serialized."""
    hidden = tensor_value("hidden", ir.DataType.BFLOAT16, "tokens", width)
    chosen = tensor_value("chosen", ir.DataType.INT32, "tokens", 2)
    graph = ir.Graph([hidden, chosen], [], nodes=[], opset_imports={"": 22})

    def weights(name, like, per_element):
        shapes = {"gate_up": [experts, 2 * inner, width // per_element], "down": [experts, width, inner // per_element]}
        return [
            derive(graph, f"{kind}.{name}", like, shape, partial(np.ones, shape, like.dtype.numpy()))
            for kind, shape in shapes.items()
        ]

    if bits:
        stored = [*weights("levels", chosen, 32 // bits), None, None, *weights("scales", hidden, 64)]
    else:
        stored = weights("", hidden, 1)
    attributes = {"bits": bits, "block": 64, **asdict(SWIGLU)}
    (output,) = Ops(graph).node("Experts", [hidden, chosen, *stored], attributes, "twostroke")
    output.name = "output"
    output.type = hidden.type
    graph.outputs.append(output)
    model = ir.Model(graph, ir_version=10)
    plugin_experts.lower(model)
    graph.sort()
    return model


@pytest.mark.parametrize("bits", [0, 8, 4])
def test_an_engine_holds_the_experts_once_and_has_no_room_to_copy_one(gpu, log, bits):  # noqa: F811
    tensorrt = library.load_tensorrt()
    tensorrt.use_kernels(90)
    library.name_the_rtx_library()
    model = one_bank(experts=8, width=1024, inner=512, bits=bits)
    builder = trt.Builder(tensorrt.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, tensorrt.logger)
    tensorrt.require(parser.parse(ir.to_proto(model).SerializeToString(), "no/file"), "parse the bank")
    profile = builder.create_optimization_profile()
    for name, size in ("hidden", 1024), ("chosen", 2):
        profile.set_shape(name, (1, size), (8, size), (16, size))
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config)

    said = "\n".join(log)
    stored = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    (held,) = re.findall(r"Total Weights Memory: (\d+)", said)
    assert stored <= int(held) < 1.01 * stored
    (scratch,) = re.findall(r"Total Activation Memory: (\d+)", said)
    activations = 16 * 2 * 512 * 2  # bytes, between the two products
    assert activations < int(scratch) < 1.2 * activations


def test_the_cpu_widens_no_whole_bank():
    model = one_bank(experts=4, width=64, inner=32)
    widen(model)
    readers = [node.op_type for value in model.graph.initializers.values() for node in value.consumers()]
    assert readers == ["TwostrokeExperts"] * 2


@pytest.mark.full
def test_an_encoders_experts_are_plugin_layers(gpu, tmp_path):
    path = export_model(tiny("mixtral"), tmp_path, "tensorrt", dtype="fp32", progress=False)
    assert [build.plugin_layers for build in builds_in(gpu, twostroke.build(path)).values()] == [2 * LAYERS]
    report = check(path)
    assert (report.backend, report.passed) == ("tensorrt on Stand-in", True)


@pytest.mark.full
def test_native_attention_keeps_the_experts_plugin(gpu, exported):
    engines = twostroke.build(exported("mixtral", "tensorrt"), attention="native", max_batch=2, max_length=32)
    assert [build.plugin_layers for build in builds_in(gpu, engines).values()] == [LAYERS] * 2


FORMS = [Case(3, bits=8, **CLAMPED), Case(12, activation="gelu_tanh"), Case(12, activation="relu2")]


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_the_plugin_passes_on_the_biases_and_the_activation(gpu, case):
    library.load_tensorrt().use_kernels(90)
    problem = Problem(case)
    inputs, attributes = node_of(problem)
    plugin = plugins.create_plugin("TwostrokeExperts", **attributes)
    with gpu.driver.active():
        gpu.driver.submit(STREAM, lambda: plugins.enqueue(plugin, list(inputs.values()), [problem.output], STREAM))
    problem.check_output(problem.output)


@pytest.mark.parametrize(
    ("experts", "width", "inner", "message"),
    [
        (4, 64, 44, "sizes are 64 and 44.*multiples of 8"),
        (4, 60, 48, "sizes are 60 and 48"),
        (5000, 64, 48, "5,000 experts"),
        (256, 2048, 2048, "2,147,483,648 gate and up weights"),
    ],
)
def test_a_bank_that_the_plugin_cannot_take_is_refused(experts, width, inner, message):
    with pytest.raises(twostroke.UnsupportedModelError, match=message):
        one_bank(experts, width, inner)
