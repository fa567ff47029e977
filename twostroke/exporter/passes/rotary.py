"""Fits the RotaryEmbedding nodes that the optimizer makes of RoPE to their inputs and their readers."""

import onnx_ir as ir

from twostroke.bundle.manifest import AttentionLayer
from twostroke.bundle.nodes import producer
from twostroke.exporter.lowering.cache_io import attention_nodes
from twostroke.exporter.ops import Ops, replace


def broadcast_angles(graph: ir.Graph) -> None:
    """The products that the node replaced broadcast one row of angles over a batch. The node does not."""
    for node in list(graph.all_nodes()):
        if node.op_type != "RotaryEmbedding" or len(node.inputs) != 3:
            continue
        heads, cosines, sines = node.inputs  # [batch, heads, tokens, head_size], and twice [batch, tokens, angles]
        if heads is None or heads.shape is None or len(heads.shape) != 4:
            continue
        assert node.graph is not None
        ops = Ops(node.graph, node)
        shape = ops.Concat(ops.Shape(heads, end=1), ops.Shape(heads, start=2, end=3), [1], axis=0)
        node.replace_input_with(1, ops.Expand(cosines, shape))
        node.replace_input_with(2, ops.Expand(sines, shape))


def fold_rotary(graph: ir.Graph, layers: tuple[AttentionLayer, ...]) -> None:
    """Hands RoPE to the attention node, which can apply it as it reads the queries and keys.

    The node gains two last inputs: each token's cosines and sines, [1, tokens, head_size / 2].
    """
    for node, index in attention_nodes(graph):
        query, key = (_rotation(each, layers[index].head_size) for each in node.inputs[:2])
        if query and key and query.inputs[1:] == key.inputs[1:] and layers[index].head_size % 16 == 0:
            count = len(node.inputs)
            node.resize_inputs(count + 2)
            node.replace_input_with(count, query.inputs[1])
            node.replace_input_with(count + 1, query.inputs[2])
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
