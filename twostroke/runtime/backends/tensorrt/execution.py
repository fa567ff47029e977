"""Deserialized engines, and execution contexts that share one scratch buffer."""

from collections.abc import Hashable, Mapping
from typing import Any

from twostroke.errors import TwostrokeError
from twostroke.runtime.backends.gpu import Device
from twostroke.runtime.backends.tensorrt.library import TensorRT
from twostroke.runtime.backends.tensorrt.runtime_cache import RuntimeCache
from twostroke.runtime.backends.tensorrt.spec import Shape
from twostroke.runtime.backends.tensorrt.store import Engines
from twostroke.user_cache import fingerprint

Bound = dict[tuple[str, str], object]  # what a context was last told


class Executor:
    """Changing a context spoils a CUDA graph that was captured from it, so each key has a context of its own."""

    def __init__(self, library: TensorRT, device: Device, engines: Engines) -> None:
        self._library = library
        self._device = device
        self._contexts: dict[Hashable, tuple[Any, Bound]] = {}
        self._engines: list[Any] = []
        self._settings: list[Any] = []  # they must outlive their contexts
        runtime = [library.create("Runtime")]
        device.on_close(runtime.clear)  # these are released in the opposite order
        device.on_close(self._engines.clear)
        for name in engines.spec.engines:
            file = engines.path / name
            self._engines.append(library.require(runtime[0].deserialize_cuda_engine(file.read_bytes()), f"load {file}"))
        self._runtime_cache = None
        if library.is_rtx:
            entry = f"runtime-{fingerprint(engines.digest, device.gpu.name)}"
            self._runtime_cache = RuntimeCache(library, self._engines[0], entry)
            device.on_close(self._runtime_cache.close)
        device.on_close(self._settings.clear)
        device.on_close(self._contexts.clear)
        self._tensors = [list(map(each.get_tensor_name, range(each.num_io_tensors))) for each in self._engines]
        self._scratch_bytes = max(engine.device_memory_size_v2 for engine in self._engines)
        self._scratch = device.allocate(self._scratch_bytes)

    def enqueue(
        self, key: Hashable, engine: int, profile: int, shapes: Mapping[str, Shape], addresses: Mapping[str, int]
    ) -> None:
        context, bound = self._shaped(key, engine, profile, shapes)
        for name in self._tensors[engine]:
            if bound.get((name, "address")) != addresses[name]:
                self._library.require(context.set_tensor_address(name, addresses[name]), f"bind {name}")
                bound[name, "address"] = addresses[name]
        self._library.require(context.execute_async_v3(self._device.stream), "run its engine")

    def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """Of the one engine, under the key None."""
        context, _ = self._shaped(None, 0, 0, shapes)
        outputs = {name: tuple(context.get_tensor_shape(name)) for name in self._tensors[0] if name not in shapes}
        for name, shape in outputs.items():
            if min(shape, default=0) < 0:
                raise TwostrokeError(f"the shape of {name} depends on the data. Export the module for cuda or cpu.")
        return outputs

    def _shaped(self, key: Hashable, engine: int, profile: int, shapes: Mapping[str, Shape]) -> tuple[Any, Bound]:
        if key not in self._contexts:
            self._contexts[key] = self._new_context(self._engines[engine], profile), {}
        context, bound = self._contexts[key]
        for name in self._tensors[engine]:
            if name in shapes and bound.get((name, "shape")) != shapes[name]:
                self._library.require(
                    context.set_input_shape(name, shapes[name]), f"give {name} the shape {shapes[name]}"
                )
                bound[name, "shape"] = shapes[name]
        return context, bound

    def _new_context(self, engine: Any, profile: int) -> Any:
        trt = self._library.api
        require = self._library.require
        settings = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._runtime_cache:
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(settings)
            self._runtime_cache.attach(config)
            if profile or engine is not self._engines[0]:
                # RTX would specialise its kernels for a shape in the background, after the graph had captured others.
                strategies = trt.DynamicShapesKernelSpecializationStrategy
                config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
            self._settings.append(config)
            settings = config
        context = require(engine.create_execution_context(settings), "create an execution context")
        context.set_device_memory(self._scratch, self._scratch_bytes)
        if profile:
            require(context.set_optimization_profile_async(profile, self._device.stream), "choose a profile")
        return context
