"""Our operations as TensorRT plugins, in Python, since pip's TensorRT has no headers. cpp/plugin.h is its twin."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from twostroke.errors import TwostrokeError
from twostroke.plugins.attention import AttentionOperation, SinkAttentionOperation
from twostroke.plugins.binding import DTYPES, Kernels
from twostroke.plugins.experts import ExpertsOperation
from twostroke.plugins.operation import Launch, Operation
from twostroke.plugins.recurrent import CausalConvOperation, GatedDeltaOperation

NAMESPACE = "twostroke"
VERSION = "1"
OPERATIONS: tuple[type[Operation], ...] = (
    AttentionOperation,
    SinkAttentionOperation,
    ExpertsOperation,
    CausalConvOperation,
    GatedDeltaOperation,
)
NATIVE = (AttentionOperation.name, SinkAttentionOperation.name)  # the nodes whose definitions TensorRT can build too

_creators: list[Any] = []  # the registry does not own them


def register(trt: Any, kernels: Callable[[], Kernels]) -> None:
    """Registers each plugin, unless it or its C++ twin is there. `kernels` is called when they are needed."""
    registry = trt.get_plugin_registry()
    for kind in OPERATIONS:
        if registry.get_creator(kind.name, VERSION, NAMESPACE) is None:
            _creators.append(_creator(trt, kernels, kind))
            if not registry.register_creator(_creators[-1], NAMESPACE):
                raise TwostrokeError(f"TensorRT did not accept the plugin {kind.name}.")


def _creator(trt: Any, kernels: Callable[[], Kernels], kind: type[Operation]) -> Any:
    field_types = {np.float32: trt.PluginFieldType.FLOAT32, np.int32: trt.PluginFieldType.INT32}
    dtypes = {trt.float32: DTYPES["fp32"], trt.float16: DTYPES["fp16"], trt.bfloat16: DTYPES["bf16"]}
    interfaces = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    def collection(arrays: dict[str, Any]) -> Any:
        fields = [trt.PluginField(name, arrays[name], field_types[dtype]) for name, dtype in kind.fields.items()]
        return trt.PluginFieldCollection(fields)

    def expressions(sizes: Sequence[Any]) -> Any:
        shape = trt.DimsExprs(len(sizes))
        for axis, size in enumerate(sizes):
            shape[axis] = size
        return shape

    class Plugin(*interfaces):  # type: ignore[misc]
        def __init__(self, operation: Operation, is_building: bool) -> None:
            for interface in interfaces:
                interface.__init__(self)
            self.plugin_name = kind.name
            self.plugin_namespace = NAMESPACE
            self.plugin_version = VERSION
            self.operation = operation
            self.is_building = is_building
            self.num_outputs = operation.output_count
            # TensorRT keeps pointers into both.
            self._arrays = {name: np.array([operation.settings[name]], dtype) for name, dtype in kind.fields.items()}
            self._fields = collection(self._arrays)

        def get_capability_interface(self, _kind: object) -> "Plugin":
            return self

        def clone(self) -> "Plugin":
            return Plugin(self.operation, self.is_building)

        def attach_to_context(self, _context: object) -> "Plugin":
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        def get_output_data_types(self, inputs: list[Any]) -> list[Any]:
            return [self._output_type(position, inputs[0]) for position in range(self.num_outputs)]

        def get_output_shapes(self, inputs: list[Any], _shape_inputs: object, _builder: object) -> list[Any]:
            shapes = [[shape[axis] for axis in range(len(shape))] for shape in inputs]
            return [expressions(sizes) for sizes in self.operation.output_shapes(shapes)]

        def supports_format_combination(self, position: int, tensors: list[Any], input_count: int) -> bool:
            tensor = tensors[position].desc
            first = tensors[0].desc
            if position < input_count:
                wanted = self._input_type(position, first.type)
            else:
                wanted = self._output_type(position - input_count, first.type)
            return bool(tensor.format == trt.TensorFormat.LINEAR and tensor.type == wanted and first.type in dtypes)

        def _input_type(self, position: int, first: Any) -> Any:
            if self.operation.is_int32(position):
                return trt.int32
            return trt.float32 if self.operation.is_fp32_input(position) else first

        def _output_type(self, position: int, first: Any) -> Any:
            return trt.float32 if self.operation.is_fp32_output(position) else first

        def get_workspace_size(self, inputs: list[Any], _outputs: object) -> int:
            greatest = [tuple(tensor.max) for tensor in inputs]
            return self.operation.workspace_bytes(kernels(), dtypes[inputs[0].desc.type], greatest)

        def get_valid_tactics(self) -> list[int]:
            return []

        def configure_plugin(self, _inputs: object, _outputs: object) -> None:
            """The kernels keep no state, so this and the next two have nothing to do."""

        def on_shape_change(self, _inputs: object, _outputs: object) -> None: ...

        def set_tactic(self, _tactic: int) -> None: ...

        def enqueue(
            self, tensors: list[Any], _: object, inputs: list[int], outputs: list[int], workspace: int, stream: int
        ) -> None:
            if self.is_building:  # the builder times layers on made-up inputs, which are no valid indices
                return
            shapes = [tuple(tensor.dims) for tensor in tensors]
            launch = Launch(dtypes[tensors[0].type], shapes, inputs, outputs, workspace, stream)
            self.operation.enqueue(kernels(), launch)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name = kind.name
            self.plugin_namespace = NAMESPACE
            self.plugin_version = VERSION
            self.field_names = collection({name: np.empty(0, dtype) for name, dtype in kind.fields.items()})

        def create_plugin(self, _name: str, fields: Any, phase: object) -> Plugin:
            given = {field.name: field.data for field in fields}
            operation = kind({name: given[name][0].item() for name in kind.fields})
            return Plugin(operation, is_building=phase == trt.TensorRTPhase.BUILD)

    return Creator()
