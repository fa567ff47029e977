"""Convolutions and scans, with their state: onnxruntime's packed operators, or the plugins' nodes."""

import numpy as np
import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.manifest import DType, StateTensor
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.lowering.cache_io import ONNX_TYPES, add_index_input, add_state_input, add_state_outputs
from twostroke.exporter.lowering.paged_attention import add_plugin, definition
from twostroke.exporter.ops import Ops, dims, inputs_of, nodes_of, replace
from twostroke.exporter.recurrent import OPAQUE_CONVOLUTION, OPAQUE_SCAN

_DTYPES: dict[ir.DataType | None, DType] = {onnx_type: dtype for dtype, onnx_type in ONNX_TYPES.items()}
_NORM_EPSILON = 1e-6  # what transformers adds to a head's sum of squares
_NORM_SHRINK = np.float32(1e-3)  # onnxruntime adds 1e-12, so the two agree on a head this much smaller
_MOST_KEY_SIZE = 256  # in the plugin's kernels


def slot_state(graph: ir.Graph, on_gpu: bool) -> tuple[StateTensor, ...]:
    """A convolution keeps its last inputs as they are. A scan's sums are always fp32."""
    state = []
    for node in _nodes(graph):
        is_convolution = node.op_type == OPAQUE_CONVOLUTION
        part = "conv" if is_convolution else "recurrent"
        index = node.attributes["layer"].as_int()
        tensor = StateTensor(
            input=f"past_{part}.{index}",
            output=f"present_{part}.{index}",
            layer=index,
            kind="slot",
            dtype=_DTYPES[node.outputs[0].dtype] if is_convolution and on_gpu else "fp32",
            entry=tuple(node.attributes["entry"].as_ints()),
        )
        state.append(tensor)
    return tuple(sorted(state, key=lambda tensor: tensor.layer))


def lower_dense(graph: ir.Graph, state: tuple[StateTensor, ...], ragged: bool, on_gpu: bool) -> None:
    """Each state tensor has a row for each sequence. Unless `ragged`, all have equally many new tokens."""
    pairs = _with_state(graph, state)
    if not pairs:
        return
    offsets = _offsets(graph, ragged)
    add_index_input(graph, names.CACHED_LENGTHS, "sequences")  # for our CPU kernels, which tell a new sequence by it
    for node, tensor in pairs:
        ops = Ops(graph, node)
        past = add_state_input(graph, tensor, tensor.slot_shape("sequences"))
        settings = node.attributes
        attributes: dict[str, object]
        if node.op_type == OPAQUE_CONVOLUTION:
            rows, weight, bias = inputs_of(node, 3)
            op_type = "VarlenCausalConvWithState"
            inputs = [rows, weight, offsets, bias, past]
            attributes = {"activation": "silu" if settings["silu"].as_int() else "none"}
            attributes["dilation"] = settings["dilation"].as_int()
        else:
            query, key, value, decay, beta = inputs_of(node, 5)
            normalize = settings["normalize"].as_int()
            if normalize and on_gpu:  # fp16 could not hold the shrunken heads
                query, key = (_normalized(ops, heads, tensor.entry[2], node.outputs[0].dtype) for heads in (query, key))
                normalize = 0
            elif normalize:
                query, key = (ops.Mul(heads, _NORM_SHRINK) for heads in (query, key))
            op_type = "GatedDeltaNet"
            inputs = [query, key, value, offsets, decay, beta, past]
            attributes = {"update_rule": "gated" if beta is None else "gated_delta"}
            attributes["scale"] = settings["scale"].as_float()
            attributes["qk_l2_norm"] = normalize
        output, present = ops.node(op_type, inputs, attributes, "com.microsoft", outputs=2)
        add_state_outputs(graph, [tensor], [past], [present])
        replace(node, output)


def lower_plugins(model: ir.Model, state: tuple[StateTensor, ...], decode: bool) -> None:
    """Each state tensor is a pool of slots. A sequence reads one slot, and writes another."""
    graph = model.graph
    pairs = _with_state(graph, state)
    if not pairs:
        return
    indices = [_offsets(graph, ragged=not decode)]
    for name in names.CACHED_LENGTHS, names.READ_SLOTS, names.WRITE_SLOTS:
        indices.append(add_index_input(graph, name, "sequences"))
    for node, tensor in pairs:
        ops = Ops(graph, node)
        past = add_state_input(graph, tensor, tensor.slot_shape("slots"))
        is_convolution = node.op_type == OPAQUE_CONVOLUTION
        function = definition("causal_conv" if is_convolution else "gated_delta")
        model.functions[function.identifier()] = function
        operands, fields = _convolution_operands(ops, node) if is_convolution else _scan_operands(ops, node)
        output, present = add_plugin(ops, function.name, [*operands, past, *indices], fields, outputs=2)
        add_state_outputs(graph, [tensor], [past], [present])
        replace(node, output)


def _normalized(ops: Ops, heads: ir.Value | None, size: int, dtype: ir.DataType | None) -> ir.Value:
    """Each head at a length of 1, with transformers' epsilon."""
    scale = np.full(size, size**-0.5, np.float32)
    wide = ops.RMSNormalization(ops.Cast(heads, to=ir.DataType.FLOAT), scale, axis=-1, epsilon=_NORM_EPSILON / size)
    return ops.Cast(wide, to=dtype)


def _convolution_operands(ops: Ops, node: ir.Node) -> tuple[list[object], dict[str, object]]:
    rows, weight, bias = inputs_of(node, 3)
    dtype = node.outputs[0].dtype
    assert dtype is not None
    channels, _, width = dims(weight)
    matrix = ops.Reshape(weight, [channels, width])
    operands: list[object] = [rows, matrix, bias or np.zeros(channels, dtype.numpy())]
    return operands, {name: node.attributes[name].as_int() for name in ("silu", "dilation")}


def _scan_operands(ops: Ops, node: ir.Node) -> tuple[list[object], dict[str, object]]:
    query, key, value, decay, beta = inputs_of(node, 5)
    settings = node.attributes
    key_size = settings["entry"].as_ints()[2]
    if key_size > _MOST_KEY_SIZE:
        raise UnsupportedModelError(
            f"its recurrent layers' key size is {key_size}, and the tensorrt target takes up to {_MOST_KEY_SIZE}"
        )
    fields: dict[str, object] = {"scale": settings["scale"].as_float(), "normalize": settings["normalize"].as_int()}
    fields["delta"] = int(beta is not None)
    if beta is None:
        beta = ops.Expand(np.float32(1), ops.Shape(value, end=2))
    if not settings["by_channel"].as_int():
        decay = ops.Unsqueeze(decay, [2])
    return [query, key, value, decay, beta], fields


def _offsets(graph: ir.Graph, ragged: bool) -> ir.Value:
    """Where each sequence's tokens start."""
    if ragged:
        return add_index_input(graph, names.QUERY_OFFSETS, "sequences + 1")
    ops = Ops(graph)
    sequences = ops.Squeeze(ops.Shape(add_index_input(graph, names.CACHED_LENGTHS, "sequences")))
    tokens = ops.Squeeze(ops.Shape(graph.inputs[0]))
    starts = ops.Mul(ops.Range(0, ops.Add(sequences, 1), 1), ops.Div(tokens, sequences))
    return ops.Cast(starts, to=ir.DataType.INT32)


def _nodes(graph: ir.Graph) -> list[ir.Node]:
    return [*nodes_of(graph, OPAQUE_CONVOLUTION, "twostroke"), *nodes_of(graph, OPAQUE_SCAN, "twostroke")]


def _with_state(graph: ir.Graph, state: tuple[StateTensor, ...]) -> list[tuple[ir.Node, StateTensor]]:
    nodes = {node.attributes["layer"].as_int(): node for node in _nodes(graph)}
    return [(nodes[tensor.layer], tensor) for tensor in state if tensor.kind == "slot"]
