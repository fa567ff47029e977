"""Calls the real plugins as TensorRT does, from a graph that onnx's reference evaluator runs."""

import ml_dtypes
import numpy as np
import onnx
import tensorrt_rtx as trt
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from twostroke.plugins import python_shell
from twostroke.plugins.attention import PAST_KEY, AttentionOperation
from twostroke.plugins.recurrent import CausalConvOperation, GatedDeltaOperation

NUMPY = {
    trt.bool: np.bool_,
    trt.float32: np.float32,
    trt.float16: np.float16,
    trt.bfloat16: ml_dtypes.bfloat16,
    trt.int32: np.int32,
    trt.int64: np.int64,
}
TRT = {np.dtype(kind): name for name, kind in NUMPY.items()}


def create_plugin(name=AttentionOperation.name, for_builder=False, **settings):
    """As TensorRT does it: made for the builder, serialized, made again for the runtime, and attached to a context."""
    creator = trt.get_plugin_registry().get_creator(name, python_shell.VERSION, python_shell.NAMESPACE)
    kinds = {trt.PluginFieldType.FLOAT32: np.float32, trt.PluginFieldType.INT32: np.int32}
    arrays = [(each.name, np.array([settings[each.name]], kinds[each.type]), each.type) for each in creator.field_names]
    fields = trt.PluginFieldCollection([trt.PluginField(*each) for each in arrays])
    built = creator.create_plugin("", fields, trt.TensorRTPhase.BUILD)
    if for_builder:
        return built.clone().attach_to_context(None)
    return creator.create_plugin("", built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME).attach_to_context(None)


def enqueue(plugin, inputs, outputs, stream):
    def describe(array):
        described = trt.PluginTensorDesc()
        described.dims, described.type, described.format = array.shape, TRT[array.dtype], trt.TensorFormat.LINEAR
        assert array.flags.c_contiguous
        return described

    def dynamic(array):
        described = trt.DynamicPluginTensorDesc()
        described.desc, described.max = describe(array), array.shape
        return described

    tensors = list(map(dynamic, (*inputs, *outputs)))
    types = [each.desc.type for each in tensors]
    assert plugin.get_output_data_types(types[: len(inputs)]) == types[len(inputs) :]
    assert all(plugin.supports_format_combination(i, tensors, len(inputs)) for i in range(len(tensors)))
    workspace = np.full(plugin.get_workspace_size(tensors[: len(inputs)], tensors[len(inputs) :]) + 16, 0xFF, np.uint8)
    described = [list(map(describe, arrays)) for arrays in (inputs, outputs)]
    plugin.on_shape_change(*described)
    addresses = [[array.ctypes.data for array in arrays] for arrays in (inputs, outputs)]
    plugin.enqueue(*described, *addresses, workspace.ctypes.data, stream)


def evaluator(context):
    class TwostrokeAttention(OpRun):
        op_domain = python_shell.NAMESPACE
        plugin = None

        def _run(self, *inputs, **settings):
            if context._stream is None:
                return (inputs[0],)
            self.plugin = self.plugin or create_plugin(self.onnx_node.op_type, **settings)
            inputs = list(map(np.ascontiguousarray, inputs))
            caches = zip(self.onnx_node.output[1:], inputs[PAST_KEY:], strict=False)
            outputs = [np.full_like(inputs[0], np.nan), *(context._tensor(name, past.shape) for name, past in caches)]
            enqueue(self.plugin, inputs, outputs, context._stream)
            return tuple(outputs)

    class TwostrokeSinkAttention(TwostrokeAttention):
        pass

    class TwostrokeExperts(OpRun):
        op_domain = python_shell.NAMESPACE
        plugin = None

        def _run(self, hidden, chosen, *weights, **settings):
            output = np.full((*chosen.shape, hidden.shape[1]), np.nan, hidden.dtype)
            if context._stream is None:
                return (np.zeros_like(output),)
            self.plugin = self.plugin or create_plugin(self.onnx_node.op_type, **settings)
            inputs = list(map(np.ascontiguousarray, (hidden, chosen, *weights)))
            enqueue(self.plugin, inputs, [output], context._stream)
            return (output,)

    class Recurrent(OpRun):
        op_domain = python_shell.NAMESPACE
        plugin = None

        def _run(self, *inputs, **settings):
            given = dict(zip(self.kind.inputs, inputs, strict=True))
            past = given["state"]
            if context._stream is None:
                return np.zeros_like(given[self.kind.like_output]), past
            self.plugin = self.plugin or create_plugin(self.kind.name, **settings)
            # A slice of the evaluator's may be misaligned, which no tensor of TensorRT's is.
            inputs = [each if each is past else each.copy() for each in inputs]
            output = np.full_like(given[self.kind.like_output], np.nan, order="C")
            present = context._tensor(self.onnx_node.output[1], past.shape)
            enqueue(self.plugin, inputs, [output, present], context._stream)
            return output, present

    recurrent = [type(kind.name, (Recurrent,), {"kind": kind}) for kind in (CausalConvOperation, GatedDeltaOperation)]
    graph = onnx.ModelProto()
    graph.CopyFrom(context._build.graph)
    del graph.functions[:]
    return ReferenceEvaluator(graph, new_ops=[TwostrokeAttention, TwostrokeSinkAttention, TwostrokeExperts, *recurrent])
