"""Puts the graph in terms of [tokens, width] rows, and computes no row that nobody reads."""

import onnx_ir as ir

from twostroke.bundle import names
from twostroke.bundle.nodes import producer
from twostroke.exporter.ops import Ops, copy_type, dims, nodes_of, replace

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Reciprocal", "Cast"),
    *("Relu", "Gelu", "Erf", "Tanh", "Sigmoid", "Sin", "Cos", "Softplus", "Greater", "Where", "Clip"),
}
_ALONG_AN_AXIS = {"LayerNormalization", "RMSNormalization", "Split"}
_RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Identity"}
SWAP_LAST_AXES = [0, 2, 1]  # between [1, tokens, width] and [1, width, tokens]


def cancel_transposes(graph: ir.Graph) -> None:
    """Around a convolution, a model computes with its tokens last. That moves to rows, so that the transposes meet."""
    for node in list(graph):
        if node.op_type == "Transpose":
            _cancel(node)
        elif not node.domain and (node.op_type in _ELEMENTWISE or node.op_type == "Split"):
            _compute_before_transposing(graph, node)


def with_tokens_first(value: ir.Value | None) -> ir.Value | None:
    """The [1, tokens, width] tensor of which this is the transpose."""
    transpose = producer(value, "Transpose")
    if transpose is None or list(transpose.attributes.get_ints("perm", [])) != SWAP_LAST_AXES:
        return None
    source = transpose.inputs[0]
    return source if _width(source, 3) and dims(source)[0] == 1 else None


def swap_last_axes(value: ir.Value) -> None:
    """Of its declared shape."""
    value.shape = ir.Shape([dims(value)[axis] for axis in SWAP_LAST_AXES])


def drop_batch_axis(graph: ir.Graph) -> None:
    """One of the trace's two leading axes is always 1. Without it, most reshapes go too."""
    for node in list(graph):
        operands = _row_operands(node, rank=3)
        if operands is None:
            continue
        ops = Ops(graph, node)
        for index, value in operands.items():
            rows = _as_rows(value) or _shaped(ops.Reshape(value, [-1, _width(value, 3)]), like=value)
            node.replace_input_with(index, rows)
        if "axis" in node.attributes:
            node.attributes.add(ir.AttrInt64("axis", -1))
        for output in node.outputs:
            readers = list(output.uses())
            batched = ops.Unsqueeze(output, [dims(output).index(1)])
            copy_type(batched, output)
            _shaped(output, like=batched)
            for reader, index in readers:
                reader.replace_input_with(index, batched)


def collapse_reshapes(graph: ir.Graph) -> None:
    for node in *nodes_of(graph, "Reshape"), *nodes_of(graph, "Squeeze"):
        output = node.outputs[0]
        rows = _as_rows(output) if _width(output, 2) else None
        if rows is not None and rows is not output:
            replace(node, rows)
        elif node.attributes.get_int("allowzero"):  # so its shape does not refer to its input's
            node.replace_input_with(0, _before(node.inputs[0], *_RESHAPES))


def select_rows_early(graph: ir.Graph) -> None:
    """Only the rows that want logits go through the last block's MLP."""
    for gather in nodes_of(graph, "Gather"):
        if not _picks_logit_rows(gather) or not _width(gather.inputs[0], 3):
            continue
        rows = _as_rows(gather.inputs[0])
        if rows is not None:
            ops = Ops(graph, gather)
            picked = _shaped(ops.Gather(rows, gather.inputs[1]), like=gather.outputs[0])
            replace(gather, ops.Unsqueeze(picked, [0]))
            _hoist(graph, picked)


def _cancel(node: ir.Node) -> None:
    inner = producer(node.inputs[0], "Transpose")
    if inner and "perm" in inner.attributes and "perm" in node.attributes:
        first = inner.attributes["perm"].as_ints()
        second = node.attributes["perm"].as_ints()
        if [first[axis] for axis in second] == sorted(first) and inner.inputs[0] is not None:
            replace(node, inner.inputs[0])


def _compute_before_transposing(graph: ir.Graph, node: ir.Node) -> None:
    is_split = node.op_type == "Split"
    operands = node.inputs[:1] if is_split else node.inputs
    sources = {index: with_tokens_first(value) for index, value in enumerate(operands) if not _is_scalar(value)}
    if not sources or None in sources.values():
        return
    if any(output.shape is None or output.is_graph_output() for output in node.outputs):
        return
    for index, source in sources.items():
        node.replace_input_with(index, source)
    if is_split:
        node.attributes.add(ir.AttrInt64("axis", SWAP_LAST_AXES[node.attributes.get_int("axis", 0)]))
    for output in node.outputs:
        readers = list(output.uses())
        transposed = Ops(graph, node).Transpose(output, perm=SWAP_LAST_AXES)
        copy_type(transposed, output)
        swap_last_axes(output)
        for reader, index in readers:
            reader.replace_input_with(index, transposed)


def _is_scalar(value: ir.Value | None) -> bool:
    """Or absent."""
    return value is None or (value.shape is not None and list(value.shape) in ([], [1]))


def _hoist(graph: ir.Graph, picked: ir.Value) -> None:
    """Moves a Gather of rows above every row-wise node that feeds nothing else."""
    gather = producer(picked, "Gather")
    assert gather is not None
    assert picked.shape is not None
    graph.sort()
    collapse_reshapes(graph)
    _remove_dead_reshapes(graph)
    moved = {gather: {0: gather.inputs[0]}}
    for node in reversed(graph):
        readers = {reader for output in node.outputs for reader in output.consumers()}
        feeds_only_moved = readers and readers <= moved.keys()
        operands = _row_operands(node, rank=2) if feeds_only_moved else None
        if operands is not None:
            moved[node] = dict(operands)
    for node, inputs in moved.items():
        for index, value in inputs.items():
            if value is not None and value.producer() not in moved:
                rows = Ops(graph, node).Gather(value, gather.inputs[1])
                rows.type = value.type
                rows.shape = ir.Shape([picked.shape[0], _width(value, 2)])
                node.replace_input_with(index, rows)
        for output in node.outputs:
            output.shape = ir.Shape([picked.shape[0], _width(output, 2)])
    assert gather.inputs[0] is not None
    replace(gather, gather.inputs[0])


def _remove_dead_reshapes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if node.op_type in _RESHAPES and not node.outputs[0].uses() and not node.outputs[0].is_graph_output():
            graph.remove(node, safe=True)


def _picks_logit_rows(gather: ir.Node) -> bool:
    indices = _before(gather.inputs[1], "Cast", "Reshape")
    return indices is not None and indices.name == names.LOGIT_INDICES and gather.attributes.get_int("axis") == 1


def _before(value: ir.Value | None, *op_types: str) -> ir.Value | None:
    """The tensor from which a chain of only those operators gives this one."""
    node = producer(value, *op_types)
    return value if node is None else _before(node.inputs[0], *op_types)


def _row_operands(node: ir.Node, rank: int) -> dict[int, ir.Value] | None:
    """The inputs that have a row for each token, if each row of the node's output depends on its own row alone."""
    if node.domain or not all(_width(output, rank) and not output.is_graph_output() for output in node.outputs):
        return None
    inputs = {index: value for index, value in enumerate(node.inputs) if value is not None}
    if node.op_type in ("MatMul", "Gemm"):
        weight = inputs.pop(1)
        fits = weight.is_initializer() and len(weight.shape or ()) == 2 and not node.attributes.get_int("transA")
    else:
        is_along_rows = node.op_type in _ALONG_AN_AXIS and node.attributes.get_int("axis") in (-1, rank - 1)
        fits = is_along_rows or node.op_type in _ELEMENTWISE
    rows = {index: value for index, value in inputs.items() if _width(value, rank)}
    others = [value for index, value in inputs.items() if index not in rows]
    have_the_same_rows = len({tuple(dims(value)[:-1]) for value in (*rows.values(), *node.outputs)}) == 1
    others_are_shared = all(value.shape is not None and len(value.shape) <= 1 for value in others)
    acts_on_rows = 0 in rows or node.op_type in _ELEMENTWISE
    return rows if fits and have_the_same_rows and others_are_shared and acts_on_rows else None


def _width(value: ir.Value | None, rank: int) -> int:
    """The width of [tokens, width], or at rank 3 of that with an axis of 1 before the last. 0 for any other shape."""
    if value is None or value.shape is None or len(value.shape) != rank:
        return 0
    *leading, width = value.shape
    fixed = [size for size in leading if isinstance(size, int)]
    return width if fixed == [1] * (rank - 2) and isinstance(width, int) else 0


def _as_rows(value: ir.Value | None) -> ir.Value | None:
    """The earliest [tokens, width] tensor of which this one is only a reshape."""
    width = _width(value, 2) or _width(value, 3)
    found = None
    while value is not None:
        if _width(value, 2) == width:
            found = value
        reshape = producer(value, *_RESHAPES)
        value = reshape.inputs[0] if reshape else None
    return found


def _shaped(rows: ir.Value, like: ir.Value) -> ir.Value:
    """Declares it as `like` without its leading axis of 1."""
    first, second, width = dims(like)
    rows.type = like.type
    rows.shape = ir.Shape([second if first == 1 else first, width])
    return rows
