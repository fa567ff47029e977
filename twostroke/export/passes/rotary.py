"""Hands RoPE to the attention node, which can apply it as it reads the queries and keys."""

import onnx_ir as ir

from twostroke.bundle.manifest import AttentionLayer
from twostroke.export.lowering.cache_io import attention_nodes
from twostroke.export.ops import replace
from twostroke.export.passes.rows import producer


def fold_rotary(graph: ir.Graph, layers: tuple[AttentionLayer, ...]) -> None:
    """The node gains two inputs: each token's cosines and sines, [1, tokens, head_size / 2]."""
    for node, index in attention_nodes(graph):
        query, key = (_rotation(each, layers[index].head_size) for each in node.inputs[:2])
        if query and key and query.inputs[1:] == key.inputs[1:] and layers[index].head_size % 16 == 0:
            node.resize_inputs(5)
            node.replace_input_with(3, query.inputs[1])
            node.replace_input_with(4, query.inputs[2])
            for rotation in query, key:
                assert rotation.inputs[0] is not None
                replace(rotation, rotation.inputs[0])


def _rotation(packed: ir.Value | None, head_size: int) -> ir.Node | None:
    """The rotation of whole heads, by halves, whose result goes to this input and nowhere else."""
    value = packed
    for op_type in ("Reshape", "Transpose", "RotaryEmbedding"):
        node = producer(value, op_type)
        if node is None or len(node.outputs[0].uses()) != 1:
            return None
        value = node.inputs[0]
    assert node is not None
    whole = node.attributes.get_int("rotary_embedding_dim", 0) in (0, head_size)
    fits = value is not None and value.shape is not None and value.shape[-1] == head_size
    return node if whole and fits and len(node.inputs) == 3 and not node.attributes.get_int("interleaved") else None
