"""The inputs and outputs that attention and recurrent layers add to a graph, in either cache layout."""

from collections.abc import Sequence

import onnx_ir as ir

from twostroke.bundle.manifest import AttentionLayer, DType, StateTensor
from twostroke.exporter.attention import OPAQUE_ATTENTION
from twostroke.exporter.ops import nodes_of, tensor_value

ONNX_TYPES: dict[DType, ir.DataType] = {
    "fp32": ir.DataType.FLOAT,
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
}


def attention_nodes(graph: ir.Graph) -> list[tuple[ir.Node, int]]:
    return [(node, node.attributes["layer"].as_int()) for node in nodes_of(graph, OPAQUE_ATTENTION, "twostroke")]


def add_index_input(graph: ir.Graph, name: str, *shape: str) -> ir.Value:
    """Or the one that the graph has by that name."""
    for value in graph.inputs:
        if value.name == name:
            return value
    value = tensor_value(name, ir.DataType.INT32, *shape)
    graph.inputs.append(value)
    return value


def kv_cache(layers: tuple[AttentionLayer, ...], dtype: DType) -> tuple[StateTensor, ...]:
    """Each layer's keys, then its values."""
    return tuple(
        StateTensor(
            input=f"past_{part}.{index}",
            output=f"present_{part}.{index}",
            layer=index,
            kind="paged",
            dtype=dtype,
            entry=(layer.kv_heads, layer.head_size),
            window=layer.window,
        )
        for index, layer in enumerate(layers)
        for part in ("key", "value")
    )


def state_of(state: Sequence[StateTensor], layer: int) -> list[StateTensor]:
    """An attention layer's."""
    return [tensor for tensor in state if tensor.kind == "paged" and tensor.layer == layer]


def add_state_input(graph: ir.Graph, tensor: StateTensor, shape: Sequence[int | str]) -> ir.Value:
    value = tensor_value(tensor.input, ONNX_TYPES[tensor.dtype], *shape)
    graph.inputs.append(value)
    return value


def add_state_outputs(
    graph: ir.Graph, tensors: Sequence[StateTensor], past: Sequence[ir.Value], present: Sequence[ir.Value]
) -> None:
    for tensor, before, after in zip(tensors, past, present, strict=True):
        after.name = tensor.output
        after.type = ir.TensorType(ONNX_TYPES[tensor.dtype])
        after.shape = before.shape
        graph.outputs.append(after)
