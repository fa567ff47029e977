"""The names of `tensorrt` that run an engine, and the module itself."""

import os
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType

from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.stand_in import plugin_api
from benchmarks.gpu.stand_in.llama import ALIGNMENT, Llama
from twostroke.runtime.backends.tensorrt.spec import Shape

REGISTRY = plugin_api.Registry()
BUILT: dict[bytes, "Engine"] = {}  # by the content of the engine's file


class Engine:
    def __init__(
        self, machine: Machine, graph: Llama, profile: Sequence[Mapping[str, Shape]], outputs: Sequence[str]
    ) -> None:
        self.machine = machine
        self.graph = graph
        self.least, _, self.most = profile
        self.tensors = [*self.most, *outputs]
        self.enqueues = 0
        self.num_io_tensors = len(self.tensors)
        self.device_memory_size_v2 = graph.scratch_bytes

    def get_tensor_name(self, index: int) -> str:
        return self.tensors[index]

    def create_execution_context(self, _strategy: object) -> "Context":
        return Context(self)


class Context:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shapes: dict[str, Shape] = {}
        self._addresses: dict[str, int] = {}
        self._scratch = 0

    def set_device_memory(self, address: int, size: int) -> None:
        require(size >= self._engine.device_memory_size_v2, "the scratch memory is smaller than the engine needs")
        self._scratch = address

    def set_input_shape(self, name: str, shape: Shape) -> bool:
        self._shapes[name] = tuple(shape)
        bounds = zip(self._engine.least[name], shape, self._engine.most[name], strict=True)
        return all(least <= size <= most for least, size, most in bounds)

    def set_tensor_address(self, name: str, address: int) -> bool:
        self._addresses[name] = address
        return address % ALIGNMENT == 0

    def execute_async_v3(self, stream: int) -> bool:
        engine = self._engine
        engine.enqueues += 1
        work = partial(engine.graph.enqueue, dict(self._shapes), dict(self._addresses), self._scratch, stream)
        engine.machine.on_stream(stream, work)
        return True


class Runtime:
    def __init__(self, _logger: object) -> None:
        """Nothing is logged: a failure is an exception, or a False."""

    def deserialize_cuda_engine(self, content: bytes) -> Engine | None:
        return BUILT.get(bytes(content))


def module() -> ModuleType:
    made = ModuleType("tensorrt")
    vars(made).update(
        plugin_api.names(REGISTRY),
        __spec__=ModuleSpec("tensorrt", None),
        __version__="11.0.0.stand-in",
        Runtime=Runtime,
        ILogger=type("ILogger", (), {}),
        ExecutionContextAllocationStrategy=Enum("ExecutionContextAllocationStrategy", "USER_MANAGED"),
    )
    return made


@cache
def install() -> None:
    """For the rest of this process, which must not have loaded a real TensorRT."""
    sys.modules["tensorrt"] = module()
    os.environ["TWOSTROKE_TENSORRT"] = "tensorrt"
