"""Attention on packed tokens, in place of onnxruntime's and the gathers that pad and unpad them."""

import onnx_ir as ir

from twostroke.bundle import names
from twostroke.runtime.backends.onnxruntime.kernels.nodes import only_reader, producer, substitute

_MAX_HEAD_SIZE = 256


def fuse_attention(node: ir.Node) -> None:
    """The node is as `export.lowering` writes it for the cpu target."""
    if node.op_type not in ("GroupQueryAttention", "MultiHeadAttention") or node.graph is None:
        return
    given, settings = {value.name: value for value in node.graph.inputs}, node.attributes
    inputs, causal = dict(enumerate(node.inputs)), node.op_type == "GroupQueryAttention"
    unpad = only_reader(node.outputs[0], "GatherND")
    packed = [_source(inputs[index] or inputs[0], "Gather") for index in range(3)]
    if unpad is None or None in packed or (shape := unpad.outputs[0].shape) is None:
        return
    heads, rotates = settings["num_heads"].as_int(), settings.get_int("do_rotary")
    head_size = shape[-1] // heads if isinstance(shape[-1], int) else 0
    if not 0 < head_size <= _MAX_HEAD_SIZE or head_size % (32 if rotates else 16):
        return

    operands, outputs = [*packed, given[names.QUERY_OFFSETS]], [unpad.outputs[0]]
    if causal and inputs[3] is not None:
        operands += [given[names.CACHED_LENGTHS], inputs[3], inputs[4]]
        outputs += node.outputs[1:]
    if rotates:
        operands += [_source(inputs[index], "Pad") for index in (7, 8)]
    attributes = {
        "heads": heads,
        "kv_heads": settings.get_int("kv_num_heads", heads),
        "head_size": head_size,
        "window": max(settings.get_int("local_window_size", 0), 0),
        "causal": int(causal),
        "joined": int(inputs[1] is None),
        "scale": settings["scale"].as_float(),
        "softcap": settings.get_float("softcap", 0.0),
    }
    if None not in operands:
        substitute([node, unpad], "Attention", operands, attributes, outputs)


def _source(value: ir.Value | None, op_type: str) -> ir.Value | None:
    node = producer(value, op_type)
    return node.inputs[0] if node else None
