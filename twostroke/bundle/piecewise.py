"""Makes a graph widen little of its 16-bit weights at a time, for a session that keeps no fp32 copy of them."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnx_ir.tape import Tape

LARGEST_PIECE = 2**24  # numbers of one matrix, which take 64 MB in fp32


def widen_piecewise(model: ir.Model) -> None:
    """The graph has been through `widen`."""
    for node in list(model.graph):
        if node.op_type in ("MatMul", "Gemm") and not node.domain:
            _multiply_in_pieces(node)
        elif (node.domain, node.op_type) == ("com.microsoft", "MoE"):
            _widen_only_chosen_experts(node)
    ir.passes.Sequential(common.RemoveUnusedNodesPass(), common.NameFixPass())(model)


def _multiply_in_pieces(node: ir.Node) -> None:
    """Each piece is a run of the matrix's rows as they are stored, so it is a tensor of the same file."""
    rows, matrix, *bias = node.inputs
    stored = _behind_cast(matrix)
    tensor = stored.const_value if stored is not None else None
    if not isinstance(tensor, ir.ExternalTensor) or len(tensor.shape) != 2 or tensor.size <= LARGEST_PIECE:
        return
    if node.attributes.get_int("transA") or node.attributes.get_float("beta", 1.0) != 1:
        return
    assert node.graph is not None
    by_output = node.attributes.get_int("transB")
    height, width = tensor.shape.numpy()
    step = max(LARGEST_PIECE // width, 1)
    tape = Tape()
    products = []
    for start in range(0, height, step):
        stop = min(start + step, height)
        piece = ir.val(f"{node.outputs[0].name}.piece{start}", const_value=_rows_of(tensor, start, stop))
        node.graph.register_initializer(piece)
        read = rows if by_output else tape.op("Slice", [rows, *(_index(tape, each) for each in (start, stop, -1))])
        product = tape.op(node.op_type, [read, _cast(tape, piece)], dict(node.attributes))
        if products and not by_output:  # at once, so that the partial sums are not all kept
            product = tape.op("Add", [products.pop(), product])
        products.append(product)
    result = tape.op("Concat", products, {"axis": -1}) if by_output else products[0]
    for addend in filter(None, bias):
        result = tape.op("Add", [result, addend])
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [result])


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
            inputs.append(_cast(tape, tape.op("Gather", [_behind_cast(weight) or weight, chosen])))
    node.graph.insert_before(node, tape.nodes)
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _behind_cast(value: ir.Value | None) -> ir.Value | None:
    cast = value.producer() if value is not None else None
    stored = cast.inputs[0] if cast is not None and cast.op_type == "Cast" else None
    return stored if stored is not None and stored.is_initializer() else None


def _rows_of(matrix: ir.ExternalTensor, start: int, stop: int) -> ir.ExternalTensor:
    height, width = matrix.shape.numpy()
    row_bytes = matrix.nbytes // height
    offset = (matrix.offset or 0) + start * row_bytes
    shape = ir.Shape([stop - start, width])
    return ir.ExternalTensor(matrix.location, offset, (stop - start) * row_bytes, matrix.dtype, shape=shape, name="")


def _cast(tape: Tape, value: ir.Value) -> ir.Value:
    return tape.op("Cast", [value], {"to": ir.DataType.FLOAT})


def _index(tape: Tape, value: int) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.array([value], np.int64))})
