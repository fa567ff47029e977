"""A strict stand-in for TensorRT's runtime, since no engine can be deserialized without a GPU.

The builder is the real one, and is watched to learn each engine's graph, tensors and profiles. To run an engine, onnx's
reference evaluator runs that graph, and hands each of our nodes to its real plugin's `enqueue`.
"""

import hashlib
import math
from dataclasses import dataclass, field

import numpy as np
import onnx
import tensorrt_rtx as trt

from tests.gpu.plugins import NUMPY, evaluator

SCRATCH = 4096


@dataclass
class Build:
    graph: onnx.ModelProto = None
    profiles: list = field(default_factory=list)  # for each, [min, opt, max] by input
    inputs: dict = field(default_factory=dict)  # dtypes
    outputs: dict = field(default_factory=dict)
    plugin_layers: int = 0
    tf32: bool = True
    allocates_as_it_runs: bool = True


def watch_builder(patch):
    """Returns a dict that gains a Build for each engine, by the engine's digest."""
    builds, current = {}, []

    def after(owner, name, record):
        original = getattr(owner, name)

        def call(*arguments):
            result = original(*arguments)
            record(result, *arguments)
            return result

        patch.setattr(owner, name, call)

    def parsed(_, __, data, path):
        graph = onnx.load_from_string(data)
        onnx.load_external_data_for_model(graph, path.rpartition("/")[0])
        current[:] = [Build(graph)]

    def built(engine, _, network, config):
        (build,) = current
        build.inputs = {each.name: each.dtype for each in map(network.get_input, range(network.num_inputs))}
        build.outputs = {each.name: each.dtype for each in map(network.get_output, range(network.num_outputs))}
        build.profiles = [
            {name: list(map(tuple, each.get_shape(name))) for name in build.inputs} for each in build.profiles
        ]
        layers = map(network.get_layer, range(network.num_layers))
        build.plugin_layers = sum(layer.type == trt.LayerType.PLUGIN_V3 for layer in layers)
        build.tf32 = config.get_flag(trt.BuilderFlag.TF32)
        build.allocates_as_it_runs = not config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if engine is not None:
            builds[hashlib.sha256(memoryview(engine)).hexdigest()] = build

    after(trt.OnnxParser, "parse", parsed)
    after(trt.IBuilderConfig, "add_optimization_profile", lambda _, __, profile: current[0].profiles.append(profile))
    after(trt.Builder, "build_serialized_network", built)
    return builds


class Runtime:
    def __init__(self, driver, builds, logger):
        driver.require_context()
        self._driver, self._builds, self._logger = driver, builds, logger

    def deserialize_cuda_engine(self, data):
        self._driver.require_context()
        if build := self._builds.get(hashlib.sha256(data).hexdigest()):
            return Engine(self._driver, build, self._logger)
        return self._logger.log(trt.ILogger.ERROR, "not an engine")


class RuntimeCache:
    """Holds a line for each set of shapes that was compiled for. `_compiled` counts that work."""

    _compiled = 0

    def __init__(self):
        self._lines = set()

    def deserialize(self, blob):
        self._lines |= set(blob.splitlines())
        return True

    def serialize(self):
        return memoryview(b"\n".join(sorted(self._lines)))

    def _compile(self, shapes):
        line = repr(sorted(shapes.items())).encode()
        RuntimeCache._compiled += line not in self._lines
        self._lines.add(line)


class RuntimeConfig:
    __slots__ = ("_cache", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class Engine:
    device_memory_size_v2 = SCRATCH

    def __init__(self, driver, build, logger):
        self._parts = driver, build, logger
        self._names = [*build.inputs, *build.outputs]

    @property
    def num_io_tensors(self):
        return len(self._names)

    def get_tensor_name(self, index):
        return self._names[index]

    def create_runtime_config(self):
        return RuntimeConfig()

    def create_execution_context(self, settings):
        assert getattr(settings, "_strategy", settings) == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return Context(*self._parts, getattr(settings, "_cache", None) or RuntimeCache())


class Context:
    def __init__(self, driver, build, logger, cache):
        driver.require_context()
        driver.allocations += 1
        self._cache = cache
        self._driver, self._build, self._logger = driver, build, logger
        self._shapes, self._addresses, self._scratch, self._profile = {}, {}, None, 0
        self._changes, self._warm_at, self._dry = 0, None, (None, None)
        self._evaluator = evaluator(self)

    def set_device_memory(self, address, size):
        self._scratch = address, size

    def set_optimization_profile_async(self, index, stream):
        self._driver.submit(stream, lambda: None)
        self._profile, self._shapes = index, {}
        return self._verdict(index < len(self._build.profiles), "no such profile")

    def set_input_shape(self, name, shape):
        least, _, most = self._build.profiles[self._profile][name]
        assert all(type(size) is int for size in shape)
        self._shapes[name] = tuple(shape)
        fits = all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))
        return self._verdict(fits, f"{name} {shape} is outside the profile, {least} to {most}")

    def set_tensor_address(self, name, address):
        assert name in self._build.inputs | self._build.outputs
        self._addresses[name] = address
        return self._verdict(type(address) is int and address % 256 == 0, f"{name} is not aligned")

    def get_tensor_shape(self, name):
        """By running the graph on zeros, with attention left out."""
        feed = {each: np.zeros(shape, NUMPY[self._build.inputs[each]]) for each, shape in self._shapes.items()}
        if self._dry[0] != self._shapes:
            self._stream = None
            self._dry = (
                dict(self._shapes),
                dict(zip(self._build.outputs, self._evaluator.run(list(self._build.outputs), feed), strict=True)),
            )
        return self._dry[1][name].shape

    def execute_async_v3(self, stream):
        build, changes = self._build, self._changes
        assert self._shapes.keys() == build.inputs.keys()
        assert self._addresses.keys() == build.inputs.keys() | build.outputs.keys()
        assert self._scratch[1] >= SCRATCH
        if self._driver.capture is not None:
            assert self._warm_at == changes, "a capture needs one enqueue before it, with the same shapes"
        self._warm_at = changes
        self._cache._compile(self._shapes)

        def run():
            assert self._changes == changes, "the context was changed after this work was enqueued or captured"
            self._driver.view(*self._scratch)
            self._stream = stream
            feed = {name: self._tensor(name, shape) for name, shape in self._shapes.items()}
            for name, value in zip(build.outputs, self._evaluator.run(list(build.outputs), feed), strict=True):
                assert value.dtype == NUMPY[build.outputs[name]]
                np.copyto(self._tensor(name, value.shape), value)

        self._driver.submit(stream, run)
        return True

    def _tensor(self, name, shape):
        kind = np.dtype(NUMPY[(self._build.inputs | self._build.outputs)[name]])
        return self._driver.view(self._addresses[name], math.prod(shape) * kind.itemsize).view(kind).reshape(shape)

    def _verdict(self, passed, reason):
        self._driver.require_context()
        self._changes += 1
        if not passed:
            self._logger.log(trt.ILogger.ERROR, reason)
        return passed
