"""The TensorRT plugin, in Python, since pip's TensorRT has no headers. cpp_shell.cpp is its twin."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from twostroke.errors import TwostrokeError
from twostroke.plugins.binding import DTYPES, Attention, Kernels

NAME, NAMESPACE, VERSION = "TwostrokeAttention", "twostroke", "1"
FIELDS = {"scale": np.float32, "window": np.int32, "softcap": np.float32, "causal": np.int32}  # and "cached"

# Inputs. Without a cache, a node has the first four and one output.
QUERY, KEY, VALUE, QUERY_OFFSETS, PAST_KEY, PAST_VALUE, CACHED_LENGTHS, PAGE_TABLE = range(8)

_creators: list[Any] = []  # the registry does not own them


def register(trt: Any, kernels: Callable[[], Kernels]) -> None:
    """Registers the plugin, unless it or its C++ twin is there. `kernels` is called when they are needed."""
    registry = trt.get_plugin_registry()
    if registry.get_creator(NAME, VERSION, NAMESPACE) is None:
        _creators.append(_creator(trt, kernels))
        if not registry.register_creator(_creators[-1], NAMESPACE):
            raise TwostrokeError("TensorRT did not accept the attention plugin.")


def _creator(trt: Any, kernels: Callable[[], Kernels]) -> Any:
    kinds = {np.float32: trt.PluginFieldType.FLOAT32, np.int32: trt.PluginFieldType.INT32}
    dtypes = {trt.float32: DTYPES["fp32"], trt.float16: DTYPES["fp16"], trt.bfloat16: DTYPES["bf16"]}
    interfaces = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)
    names = {**FIELDS, "cached": np.int32}

    def collection(arrays: dict[str, Any]) -> Any:
        return trt.PluginFieldCollection([trt.PluginField(name, arrays[name], kinds[names[name]]) for name in names])

    class Plugin(*interfaces):  # type: ignore[misc]
        def __init__(self, settings: dict[str, Any]) -> None:
            for interface in interfaces:
                interface.__init__(self)
            self.plugin_name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, VERSION
            self.settings = settings
            self.num_outputs = 3 if settings["cached"] else 1
            # TensorRT keeps pointers into both.
            self._arrays = {name: np.array([settings[name]], kind) for name, kind in names.items()}
            self._fields = collection(self._arrays)

        def get_capability_interface(self, _kind: object) -> "Plugin":
            return self

        def clone(self) -> "Plugin":
            return Plugin(self.settings)

        def attach_to_context(self, _context: object) -> "Plugin":
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        def get_output_data_types(self, inputs: list[Any]) -> list[Any]:
            return [inputs[QUERY]] * self.num_outputs

        def get_output_shapes(self, inputs: list[Any], _shape_inputs: object, _builder: object) -> list[Any]:
            return [inputs[QUERY], *inputs[PAST_KEY : PAST_VALUE + 1]]

        def supports_format_combination(self, position: int, tensors: list[Any], input_count: int) -> bool:
            tensor, query = tensors[position].desc, tensors[QUERY].desc
            is_index = position < input_count and position in (QUERY_OFFSETS, CACHED_LENGTHS, PAGE_TABLE)
            wanted = trt.int32 if is_index else query.type
            return bool(tensor.format == trt.TensorFormat.LINEAR and tensor.type == wanted and query.type in dtypes)

        def get_workspace_size(self, inputs: list[Any], _outputs: object) -> int:
            _, heads, head_size = inputs[QUERY].max
            return kernels().attention_workspace(inputs[QUERY_OFFSETS].max[0] - 1, heads, head_size)

        def get_valid_tactics(self) -> list[int]:
            return []

        def configure_plugin(self, _inputs: object, _outputs: object) -> None:
            """The kernels keep no state, so this and the next two have nothing to do."""

        def on_shape_change(self, _inputs: object, _outputs: object) -> None: ...

        def set_tactic(self, _tactic: int) -> None: ...

        def enqueue(
            self, tensors: list[Any], _: object, inputs: list[int], outputs: list[int], workspace: int, stream: int
        ) -> None:
            call = Attention(
                inputs[QUERY], inputs[KEY], inputs[VALUE], **{name: self.settings[name] for name in FIELDS}
            )
            call.query_offsets, call.output, call.workspace = inputs[QUERY_OFFSETS], outputs[0], workspace
            call.dtype = dtypes[tensors[QUERY].type]
            call.tokens, call.heads, call.head_size = tensors[QUERY].dims
            call.kv_heads, call.sequences = tensors[KEY].dims[1], tensors[QUERY_OFFSETS].dims[0] - 1
            if self.settings["cached"]:
                call.key_cache, call.value_cache = outputs[1:]
                call.cached_lengths, call.page_table = inputs[CACHED_LENGTHS], inputs[PAGE_TABLE]
                call.page_size, call.table_width = tensors[PAST_KEY].dims[1], tensors[PAGE_TABLE].dims[1]
                size = math.prod(tensors[PAST_KEY].dims) * tensors[PAST_KEY].type.itemsize
                for past, present in zip(inputs[PAST_KEY : PAST_VALUE + 1], outputs[1:], strict=True):
                    if past != present:
                        _copy_cache(present, past, size, stream)
            kernels().launch(call, stream)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, VERSION
            self.field_names = collection({name: np.empty(0, kind) for name, kind in names.items()})

        def create_plugin(self, _name: str, fields: Any, _phase: object) -> Plugin:
            given = {field.name: field.data for field in fields}
            return Plugin({name: given[name][0].item() for name in names})

    return Creator()


def _copy_cache(present: int, past: int, size: int, stream: int) -> None:
    from cuda.bindings import driver

    warnings.warn("the plugin's past and present are at two addresses, so each step copies the cache.", stacklevel=1)
    (status,) = driver.cuMemcpyDtoDAsync(present, past, size, stream)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise TwostrokeError(f"cuMemcpyDtoDAsync failed: {status.name}.")
