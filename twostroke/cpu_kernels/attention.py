"""Attention on packed tokens and a paged cache, in place of onnxruntime's and the gathers that pad and unpad them."""

from typing import Any, NamedTuple

import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.nodes import producer
from twostroke.cpu_kernels.nodes import constant, index_input, only_reader, substitute

_MAX_HEAD_SIZE = 256
_PAST = slice(3, 5)  # among GroupQueryAttention's inputs
_SINKS = 11
_BIAS = 5  # among MultiHeadAttention's

# The inputs, by position, and the attributes that the kernel stands for. A node with any other stays onnxruntime's.
_INPUTS = {
    "GroupQueryAttention": {*range(10), _SINKS, 16},  # up to RoPE's positions, and last the queries' lengths
    "MultiHeadAttention": {0, 1, 2, 4, _BIAS},  # 4 is the keys' lengths
}
_ATTRIBUTES = {"num_heads", "kv_num_heads", "scale", "local_window_size", "softcap", "do_rotary", "mask_filter_value"}


class _Match(NamedTuple):
    node: ir.Node
    unpad: ir.Node
    attributes: dict[str, Any]


def fuse_attention(graph: ir.Graph) -> None:
    """A cache is paged in every layer or in none. So one cached layer that the kernel cannot take keeps them all."""
    nodes = [node for node in graph if node.op_type in _INPUTS]
    matches = [match for match in map(_match, nodes) if match]
    given = {value.name: value for value in graph.inputs}
    if names.CACHED_LENGTHS in given and len(matches) < len(nodes):
        return
    for node, unpad, attributes in matches:
        operands = [*_heads(node), given.get(names.QUERY_OFFSETS)]
        outputs = [unpad.outputs[0]]
        if names.CACHED_LENGTHS in given:
            table_name = names.WINDOW_PAGE_TABLE if attributes["window"] else names.PAGE_TABLE
            table = index_input(graph, table_name, "sequences", "pages a sequence")
            pool = "window_pages" if attributes["window"] else "pages"
            operands += [given[names.CACHED_LENGTHS], table, *node.inputs[_PAST]]
            outputs += node.outputs[1:]
            for cache in filter(None, (*node.inputs[_PAST], *node.outputs[1:])):
                cache.shape = ir.Shape([pool, attributes["kv_heads"], f"words for heads of {attributes['head_size']}"])
        substitute([node, unpad], "Attention", [*operands, *_rope_tables(node), *_sinks(node)], attributes, outputs)


def _match(node: ir.Node) -> _Match | None:
    """The node is as `exporter.lowering` writes it for the cpu target."""
    settings = node.attributes
    given = {position for position, value in enumerate(node.inputs) if value is not None}
    if given - _INPUTS[node.op_type] or set(settings) - _ATTRIBUTES:
        return None
    unpad = only_reader(node.outputs[0], "GatherND")
    shape = unpad.outputs[0].shape if unpad else None
    if unpad is None or shape is None or None in (*_heads(node), *_rope_tables(node)):
        return None
    heads = settings["num_heads"].as_int()
    head_size = shape[-1] // heads if isinstance(shape[-1], int) else 0
    if not 0 < head_size <= _MAX_HEAD_SIZE or head_size % (32 if _rope_tables(node) else 16):
        return None
    window = _window(node)
    if window is None:
        return None
    attributes = {
        "heads": heads,
        "kv_heads": settings.get_int("kv_num_heads", heads),
        "head_size": head_size,
        "window": window,
        "causal": int(node.op_type == "GroupQueryAttention"),
        "joined": int(node.inputs[1] is None),
        "sinks": len(_sinks(node)),
        "scale": settings["scale"].as_float(),
        "softcap": settings.get_float("softcap", 0.0),
    }
    return _Match(node, unpad, attributes)


def _heads(node: ir.Node) -> list[ir.Value | None]:
    """The packed queries, keys and values, which may be one tensor."""
    return [_source(value or node.inputs[0], "Gather") for value in node.inputs[:3]]


def _rope_tables(node: ir.Node) -> list[ir.Value | None]:
    return [_source(value, "Pad") for value in node.inputs[7:9]] if node.attributes.get_int("do_rotary") else []


def _sinks(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[_SINKS : _SINKS + 1] if value is not None]


def _source(value: ir.Value | None, op_type: str) -> ir.Value | None:
    node = producer(value, op_type)
    return node.inputs[0] if node else None


def _window(node: ir.Node) -> int | None:
    """0 for none. A two-sided one is the bias Where(Less(distances, window), ...). None if it has any other bias."""
    if node.op_type == "GroupQueryAttention":
        return max(node.attributes.get_int("local_window_size", 0), 0)
    if len(node.inputs) <= _BIAS:
        return 0
    is_near = producer(_source(node.inputs[_BIAS], "Where"), "Less")
    window = constant(is_near.inputs[1]) if is_near else None
    return None if window is None else int(window.numpy())
