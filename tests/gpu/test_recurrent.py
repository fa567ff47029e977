"""The plugins of the recurrent layers, in real engines and through their own `enqueue`."""

import ctypes
import os
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import tensorrt_rtx as trt

from benchmarks.gpu.recurrent_cases import MAMBA_2, SHAPES, ConvCase, DeltaCase
from tests.gpu import plugins
from tests.gpu.driver import STREAM
from tests.gpu.test_profiles import log  # noqa: F401 (a fixture)
from tests.helpers import python
from tests.kernels.test_recurrent import model_of
from twostroke.runtime.backends.tensorrt import library

# No two sizes are equal, and every attribute matters.
DISTINCT = [
    ConvCase((9, 2), "bf16", fresh=(1,), channels=7, width=4, dilation=2),
    ConvCase((3, 1), "fp32", silu=0),
    DeltaCase((6, 1, 1), "bf16", fresh=(1,), key_heads=2, heads=4, key_size=12, by_channel=True, normalize=0),
    DeltaCase((3, 1), "fp16", delta=0),
    DeltaCase((1, 1), "fp32", **MAMBA_2),
]


def as_typed(array):
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def build_node(problem, slots):
    """Builds an engine of the one node. Returns its layers' types, and its outputs' dtypes."""
    tensorrt = library.load_tensorrt()
    library.name_the_rtx_library()
    builder = trt.Builder(tensorrt.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, tensorrt.logger)
    tensorrt.require(parser.parse(model_of(problem).SerializeToString(), "no/file"), "parse the node")
    profile = builder.create_optimization_profile()
    for name, array in problem.inputs.items():
        shape = (slots, *array.shape[1:]) if name == "state" else array.shape
        profile.set_shape(name, (1, *shape[1:]), shape, shape)
    config = builder.create_builder_config()
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config)
    layers = [network.get_layer(index).type for index in range(network.num_layers)]
    return layers, [network.get_output(index).dtype for index in range(network.num_outputs)]


def check_engine(case):
    problem = replace(case, new=(4, 1)).problem()
    layers, dtypes = build_node(problem, slots=64)
    assert layers == [trt.LayerType.PLUGIN_V3]
    assert dtypes == [plugins.TRT[as_typed(each).dtype] for each in (problem.output, problem.inputs["state"])]


@pytest.mark.parametrize("name", SHAPES)
def test_a_node_is_one_plugin_layer_with_no_room_to_copy_its_pool(gpu, log, name):  # noqa: F811
    library.load_tensorrt().use_kernels(90)
    check_engine(SHAPES[name])
    (scratch,) = re.findall(r"Total Activation Memory: (\d+)", "\n".join(log))
    assert int(scratch) < 4096


@pytest.mark.parametrize("case", DISTINCT, ids=str)
def test_the_plugin_passes_on_every_size_and_attribute(gpu, case):
    library.load_tensorrt().use_kernels(90)
    problem = case.problem()
    inputs = {name: each.copy() for name, each in problem.inputs.items()}
    outputs = [problem.output, inputs["state"]]
    plugin = plugins.create_plugin(problem.name, **problem.attributes)
    arrays = [list(map(as_typed, each)) for each in (inputs.values(), outputs)]
    with gpu.driver.active():
        gpu.driver.submit(STREAM, lambda: plugins.enqueue(plugin, *arrays, STREAM))
    problem.check_results(*outputs)


@pytest.mark.parametrize("case", DISTINCT, ids=str)
def test_a_pool_at_two_addresses_is_copied_with_a_warning(gpu, monkeypatch, case):
    from cuda.bindings import driver

    def copy(to, source, size, _stream):
        ctypes.memmove(to, source, size)
        return (driver.CUresult.CUDA_SUCCESS,)

    monkeypatch.setattr(driver, "cuMemcpyDtoDAsync", copy)
    library.load_tensorrt().use_kernels(90)
    problem = case.problem()
    outputs = [problem.output, np.zeros_like(problem.inputs["state"])]
    plugin = plugins.create_plugin(problem.name, **problem.attributes)
    arrays = [list(map(as_typed, each)) for each in (problem.inputs.values(), outputs)]
    with gpu.driver.active(), pytest.warns(UserWarning, match="two addresses"):
        plugins.enqueue(plugin, *arrays, STREAM)
    problem.check_results(*outputs)


@pytest.mark.full
def test_the_cpp_twins_build_engines_of_the_same_types(cpp_plugins):
    code = """
import ctypes
from tests.gpu.test_recurrent import DISTINCT, check_engine
from twostroke.plugins import python_shell
ctypes.CDLL(sys.argv[1])
for case in DISTINCT:
    check_engine(case)
assert not python_shell._creators"""
    run = python(code, cpp_plugins, env=os.environ | {"TWOSTROKE_TENSORRT": "tensorrt_rtx"})
    assert run.returncode == 0, run.stderr
