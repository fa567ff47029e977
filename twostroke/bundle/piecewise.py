"""Makes a graph widen few of its 16-bit or quantized weights at a time, for a session with no fp32 copy of them."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnx_ir.tape import Tape

from twostroke.bundle.nodes import add_cast_to_fp32, add_int64, holds_a_graph, producer

LARGEST_PIECE = 2**24  # numbers of one matrix, which take 64 MB in fp32


def widen_piecewise(model: ir.Model) -> None:
    """The graph has been through `widen`."""
    for node in list(model.graph):
        if node.op_type in ("MatMul", "Gemm") and not node.domain:
            _multiply_in_pieces(node)
        elif (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits"):
            _dequantize_in_pieces(node)
        elif (node.domain, node.op_type) == ("com.microsoft", "MoE"):
            _widen_only_chosen_experts(node)
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.NameFixPass())(model)
    widen_when_read(model.graph)


def widen_when_read(graph: ir.Graph) -> None:
    """Has onnxruntime run each node that reads only weights right before its reader, by moving those to the front.

    It orders nodes by a search from the outputs that takes a node's latest input first. A Cast that stands just before
    its reader would so run before all the earlier layers, and every weight would be in fp32 at once.
    """
    of_weights: set[ir.Value | None] = {None, *graph.initializers.values()}
    others = []
    for node in graph:
        if of_weights.issuperset(node.inputs) and not holds_a_graph(node):
            of_weights.update(node.outputs)
        else:
            others.append(node)
    graph.remove(others)
    graph.extend(others)


def _multiply_in_pieces(node: ir.Node) -> None:
    rows, matrix, *bias = node.inputs
    stored = _in_file(_behind_cast(matrix))
    if stored is None or len(stored.shape) != 2 or stored.size <= LARGEST_PIECE:
        return
    if node.attributes.get_int("transA") or node.attributes.get_float("beta", 1.0) != 1:
        return
    by_output = node.attributes.get_int("transB")
    tape = Tape()
    products: list[ir.Value] = []
    for start, stop in _runs(*stored.shape.numpy()):
        read = rows
        if not by_output:
            read = tape.op("Slice", [rows, add_int64(tape, [start]), add_int64(tape, [stop]), add_int64(tape, [-1])])
        piece = add_cast_to_fp32(tape, _piece(node, stored, start, stop))
        product = tape.op(node.op_type, [read, piece], dict(node.attributes))
        if products and not by_output:  # at once, so that the partial sums are not all kept
            product = tape.op("Add", [products.pop(), product])
        products.append(product)
    result = tape.op("Concat", products, {"axis": -1}) if by_output else products[0]
    for addend in filter(None, bias):
        result = tape.op("Add", [result, addend])
    _replace(node, tape, result)


def _dequantize_in_pieces(node: ir.Node) -> None:
    """Unless it may pack them, onnxruntime makes an fp32 matrix of the levels at each run."""
    rows, levels, scales, *others = node.inputs
    stored_levels = _in_file(levels)
    stored_scales = _in_file(_behind_cast(scales) or scales)
    outputs = node.attributes["N"].as_int()
    inputs = node.attributes["K"].as_int()
    if stored_levels is None or stored_scales is None or others or outputs * inputs <= LARGEST_PIECE:
        return
    tape = Tape()
    products = []
    for start, stop in _runs(outputs, inputs):
        own_levels = _piece(node, stored_levels, start, stop)
        own_scales = add_cast_to_fp32(tape, _piece(node, stored_scales, start, stop))
        attributes: dict[str, ir.Attr | int] = {**node.attributes, "N": stop - start}
        products.append(tape.op(node.op_type, [rows, own_levels, own_scales], attributes, domain=node.domain))
    _replace(node, tape, tape.op("Concat", products, {"axis": -1}))


def _widen_only_chosen_experts(node: ir.Node) -> None:
    """The node gets a bank of the experts that this run's rows go to. As in every bundle, each row has one."""
    rows, route, *weights = node.inputs
    if not any(map(_behind_cast, weights)):
        return
    assert node.graph is not None
    tape = Tape()
    chosen = tape.op("Unique", [tape.op("ArgMax", [route], {"axis": 1, "keepdims": 0})])
    inputs: list[ir.Value | None] = [rows, tape.op("Gather", [route, chosen], {"axis": 1})]
    for weight in weights:
        if weight is None:
            inputs.append(None)
        else:
            inputs.append(add_cast_to_fp32(tape, tape.op("Gather", [_behind_cast(weight) or weight, chosen])))
    node.graph.insert_before(node, tape.nodes)
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _behind_cast(value: ir.Value | None) -> ir.Value | None:
    """The initializer of which it is a Cast."""
    cast = producer(value, "Cast")
    stored = cast.inputs[0] if cast else None
    return stored if stored is not None and stored.is_initializer() else None


def _in_file(value: ir.Value | None) -> ir.ExternalTensor | None:
    return value.const_value if value is not None and isinstance(value.const_value, ir.ExternalTensor) else None


def _runs(rows: int, width: int) -> list[tuple[int, int]]:
    step = max(LARGEST_PIECE // width, 1)
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def _piece(reader: ir.Node, whole: ir.ExternalTensor, start: int, stop: int) -> ir.Value:
    """An initializer for a run of rows, which reads them where they are in the file."""
    assert reader.graph is not None
    rows, *row_shape = whole.shape.numpy()
    row_bytes = whole.nbytes // rows
    name = f"{reader.outputs[0].name}.{whole.name}.from{start}"
    offset = (whole.offset or 0) + start * row_bytes
    shape = ir.Shape([stop - start, *row_shape])
    tensor = ir.ExternalTensor(whole.location, offset, (stop - start) * row_bytes, whole.dtype, shape=shape, name=name)
    piece = ir.val(name, const_value=tensor)
    reader.graph.register_initializer(piece)
    return piece


def _replace(node: ir.Node, tape: Tape, result: ir.Value) -> None:
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [result])
