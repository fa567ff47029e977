"""The names of `tensorrt` that a Python plugin uses, and the calls that TensorRT makes to one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from twostroke.runtime.backends.tensorrt.spec import Shape

TensorFormat = Enum("TensorFormat", "LINEAR")
PluginFieldType = Enum("PluginFieldType", "FLOAT32 INT32")
TensorRTPhase = Enum("TensorRTPhase", "BUILD RUNTIME")


class DataType(NamedTuple):
    name: str
    itemsize: float


_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "int64": 8, "int32": 4, "int8": 1, "uint8": 1, "int4": 0.5}
DTYPES = {name: DataType(name, size) for name, size in _SIZES.items()}


class PluginField(NamedTuple):
    name: str
    data: Any
    type: PluginFieldType


class PluginTensorDesc(NamedTuple):
    dims: Shape
    type: DataType
    format: TensorFormat = TensorFormat.LINEAR


class DynamicPluginTensorDesc(NamedTuple):
    desc: PluginTensorDesc
    max: Shape


class Registry:
    def __init__(self) -> None:
        self._creators: dict[tuple[str, str, str], Any] = {}

    def register_creator(self, creator: Any, namespace: str) -> bool:
        self._creators[creator.name, creator.plugin_version, namespace] = creator
        return True

    def get_creator(self, name: str, version: str, namespace: str) -> Any:
        return self._creators.get((name, version, namespace))


def names(registry: Registry) -> dict[str, object]:
    """For the module."""
    bases = ["IPluginV3", "IPluginV3OneCore", "IPluginV3OneBuild", "IPluginV3OneRuntime", "IPluginCreatorV3One"]
    classes = [TensorFormat, PluginFieldType, TensorRTPhase, PluginField, *(type(name, (), {}) for name in bases)]
    functions = {"PluginFieldCollection": list, "get_plugin_registry": lambda: registry}
    return DTYPES | functions | {each.__name__: each for each in classes}


class Bound(NamedTuple):
    """A plugin's input or output."""

    address: int
    desc: PluginTensorDesc


@dataclass(frozen=True)
class PluginLayer:
    plugin: Any

    @classmethod
    def create(cls, registry: Registry, op_type: str, attributes: Mapping[str, float]) -> "PluginLayer":
        """Made for the builder, serialized, made again for the runtime, and attached to a context."""
        creator = registry.get_creator(op_type, "1", "twostroke")
        kinds = {PluginFieldType.FLOAT32: np.float32, PluginFieldType.INT32: np.int32}
        fields = [
            each._replace(data=np.array([attributes[each.name]], kinds[each.type])) for each in creator.field_names
        ]
        built = creator.create_plugin("", fields, TensorRTPhase.BUILD)
        loaded = creator.create_plugin("", built.get_fields_to_serialize(), TensorRTPhase.RUNTIME)
        return cls(loaded.attach_to_context(None))

    def workspace_bytes(self, inputs: Sequence[PluginTensorDesc], outputs: Sequence[PluginTensorDesc]) -> int:
        """For tensors of up to these shapes."""
        largest = [[DynamicPluginTensorDesc(each, each.dims) for each in side] for side in (inputs, outputs)]
        return self.plugin.get_workspace_size(*largest)

    def enqueue(self, inputs: Sequence[Bound], outputs: Sequence[Bound], workspace: int, stream: int) -> None:
        described = [[each.desc for each in side] for side in (inputs, outputs)]
        addresses = [[each.address for each in side] for side in (inputs, outputs)]
        self.plugin.on_shape_change(*described)
        self.plugin.enqueue(*described, *addresses, workspace, stream)
