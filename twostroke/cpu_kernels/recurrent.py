"""The recurrent operators, on pools of states. onnxruntime's need each batch's states side by side."""

from typing import Any, NamedTuple

import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.nodes import producer
from twostroke.cpu_kernels.nodes import constant, index_input, substitute

_LONGEST_HISTORY = 32  # as in src/convolution.h
_LONGEST_KEY = 512  # as in src/delta_rule.h
_NORM_EPSILON = 1e-12  # in onnxruntime's GatedDeltaNet


class _Match(NamedTuple):
    node: ir.Node
    op_type: str
    offsets: ir.Value | None
    past: ir.Value | None
    operands: list[ir.Value | None]
    attributes: dict[str, Any]


class _Columns(NamedTuple):
    """Where a tensor's row for each token lies in `source`."""

    source: ir.Value
    start: int
    stride: int


def fuse_recurrent(graph: ir.Graph) -> None:
    """States are pooled in every layer or in none. So one node that the kernels cannot take keeps them all."""
    matchers = {"VarlenCausalConvWithState": _match_convolution, "GatedDeltaNet": _match_delta_rule}
    nodes = [node for node in graph if node.domain == "com.microsoft" and node.op_type in matchers]
    matches = [matchers[node.op_type](node) for node in nodes]
    usable = [match for match in matches if match and _can_be_pooled(match)]
    if not nodes or len(usable) < len(nodes):
        return
    index_names = names.CACHED_LENGTHS, names.READ_SLOTS, names.WRITE_SLOTS
    indices = [index_input(graph, name, "sequences") for name in index_names]
    for node in nodes:
        match = matchers[node.op_type](node)  # again, since its input may be the output of a node that has gone
        assert match is not None
        assert match.past is not None
        match.past.shape = node.outputs[1].shape = ir.Shape(["slots", *_entry(match.past)])
        inputs = [match.offsets, *indices, match.past, *match.operands]
        substitute([node], match.op_type, inputs, match.attributes, node.outputs)


def fuse_softplus(node: ir.Node) -> None:
    """So that a decay has the same bits in any chunk."""
    if node.op_type == "Softplus" and not node.domain and node.outputs[0].dtype == ir.DataType.FLOAT:
        substitute([node], "Softplus", node.inputs, {}, node.outputs)


def _can_be_pooled(match: _Match) -> bool:
    """Its sequences are the batch's, and nothing else in the graph sees its state."""
    if match.offsets is None or match.offsets.name != names.QUERY_OFFSETS or len(match.node.outputs) != 2:
        return False
    present = match.node.outputs[1]
    is_own_input = match.past is not None and match.past.is_graph_input() and len(match.past.uses()) == 1
    return is_own_input and present.is_graph_output() and not present.uses()


def _match_convolution(node: ir.Node) -> _Match | None:
    if len(node.inputs) != 5 or not set(node.attributes) <= {"activation", "dilation"}:
        return None
    x, weight, offsets, bias, past = node.inputs
    activation = node.attributes.get_string("activation", "none")
    dilation = node.attributes.get_int("dilation", 1)
    if activation not in ("none", "silu", "swish") or len(_entry(past)) != 2 or dilation < 1:
        return None
    channels, history = _entry(past)
    if history > _LONGEST_HISTORY or history % dilation:
        return None
    attributes = {
        "channels": channels,
        "width": history // dilation + 1,
        "dilation": dilation,
        "silu": int(activation != "none"),
    }
    return _Match(node, "Convolution", offsets, past, [x, weight] if bias is None else [x, weight, bias], attributes)


def _match_delta_rule(node: ir.Node) -> _Match | None:
    if len(node.inputs) != 7 or not set(node.attributes) <= {"update_rule", "scale", "qk_l2_norm"}:
        return None
    query, key, value, offsets, decay, beta, past = node.inputs
    rule = node.attributes.get_string("update_rule", "gated_delta")
    if rule != ("gated" if beta is None else "gated_delta") or query is None or key is None or value is None:
        return None
    normalizes = node.attributes.get_int("qk_l2_norm", 0) != 0
    epsilon = _NORM_EPSILON
    if normalizes:
        query, key, factor = _before_scaling(query, key)
        epsilon /= factor**2
    if len(_entry(past)) != 3 or len(_entry(key)) != 2:
        return None
    value_heads, value_size, key_size = _entry(past)
    key_heads = _entry(key)[0]
    if key_size > _LONGEST_KEY or _entry(decay) not in ((value_heads,), (value_heads, key_size)):
        return None
    columns = [_columns(each, key_heads * key_size) for each in (query, key)]
    columns.append(_columns(value, value_heads * value_size))
    attributes = {
        "key_heads": key_heads,
        "value_heads": value_heads,
        "key_size": key_size,
        "value_size": value_size,
        "decays_by_key": int(len(_entry(decay)) == 2),
        "normalizes": int(normalizes),
        "epsilon": epsilon,
        "starts": [each.start for each in columns],
        "strides": [each.stride for each in columns],
        "scale": node.attributes.get_float("scale", 0.0) or key_size**-0.5,
    }
    operands = [*(each.source for each in columns), decay, *filter(None, [beta])]
    return _Match(node, "DeltaRule", offsets, past, operands, attributes)


def _before_scaling(query: ir.Value, key: ir.Value) -> tuple[ir.Value, ir.Value, float]:
    """The exporter multiplies both by one number, which after the norm has changed nothing but its epsilon."""
    sources, factors = [], set()
    for heads in query, key:
        product = producer(heads, "Mul")
        number = constant(product.inputs[1]) if product else None
        if product is None or product.inputs[0] is None or number is None or number.shape.rank():
            return query, key, 1.0
        sources.append(product.inputs[0])
        factors.add(float(number.numpy()))
    factor = factors.pop()
    if factors or not 1e-6 <= factor <= 1:
        return query, key, 1.0
    return sources[0], sources[1], factor


def _entry(value: ir.Value | None) -> tuple[int, ...]:
    """The shape of an fp32 tensor, after its first axis. Empty unless all of that is known."""
    if value is None or value.shape is None or value.dtype != ir.DataType.FLOAT:
        return ()
    known = tuple(size for size in value.shape[1:] if isinstance(size, int) and size > 0)
    return known if len(known) == len(value.shape) - 1 else ()


def _columns(heads: ir.Value, width: int) -> _Columns:
    """Looks behind reshapes and a Split, whose copies are then not needed."""
    while (reshape := producer(heads, "Reshape", "Squeeze", "Unsqueeze")) and reshape.inputs[0] is not None:
        heads = reshape.inputs[0]
    split = producer(heads, "Split")
    if split is None or split.attributes.get_int("axis") not in (-1, 1) or _entry(heads) != (width,):
        return _Columns(heads, 0, width)
    parts = [_entry(part) for part in split.outputs]
    if split.inputs[0] is None or not all(parts):
        return _Columns(heads, 0, width)
    widths = [part[0] for part in parts]
    return _Columns(split.inputs[0], sum(widths[: heads.index()]), sum(widths))
