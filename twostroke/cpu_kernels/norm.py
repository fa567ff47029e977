"""One node for a norm that no product has taken, with the Split and Reshapes around it and the nodes after it."""

from typing import Any

import onnx_ir as ir

from twostroke.bundle.nodes import producer
from twostroke.cpu_kernels import DOMAIN
from twostroke.cpu_kernels.formula import Formula, following, is_uniform
from twostroke.cpu_kernels.nodes import constant, only_reader, substitute, successor

NORMS = {"RMSNormalization": 1, "LayerNormalization": 2}  # as src/linear.h numbers them


def fuse_norms(graph: ir.Graph) -> None:
    """The products have been fused already."""
    splits = dict.fromkeys(_fuse_norm(node) for node in graph if node.op_type in NORMS and not node.domain)
    for split in splits:
        if split is not None:
            _copy_other_pieces(split)


def _fuse_norm(norm: ir.Node) -> ir.Node | None:
    """Returns the Split whose work it has taken a part of, if there is one."""
    rows, *vectors = (value for value in norm.inputs if value is not None)
    size = _width(rows)
    is_plain = len(norm.outputs) == 1 and norm.attributes.get_int("axis", -1) == -1
    if not size or not is_plain or not all(_is_vector(vector, size) for vector in vectors):
        return None

    old = [norm, *following(norm, size)]
    inputs = [rows, *vectors]
    after = Formula(norm.outputs, inputs, old[1:])

    # With a shape of its own for the output, it can do without the Reshapes and the Split.
    reshape = only_reader(old[-1].outputs[0], "Reshape")
    if reshape and _shape(reshape.outputs[0]):
        old.append(reshape)
    shape = _shape(old[-1].outputs[0])
    reshape = producer(rows, "Reshape")
    source = reshape.inputs[0] if reshape and only_reader(rows, norm.op_type) else None
    if shape and reshape and source is not None and _width(source) and _width(source) % size == 0:
        old.insert(0, reshape)
        rows = source
    split = producer(rows, "Split") if shape else None
    split = split if split and _is_of_columns(split) else None
    inputs[0], start = _columns(split, rows) if split else (rows, 0)

    attributes = _attributes(size, start, _width(rows), shape, after.steps)
    attributes["vectors"] = len(vectors)
    attributes["centred"] = int(norm.op_type == "LayerNormalization")
    attributes["epsilon"] = norm.attributes.get_float("epsilon", 1e-5)
    substitute(old, "Norm", inputs, attributes, old[-1].outputs)
    return split


def _copy_other_pieces(split: ir.Node) -> None:
    """So that onnxruntime has nothing left to do there. Its Split would copy every piece."""
    graph = split.graph
    assert graph is not None
    for piece in split.outputs:
        if piece.uses():
            source, start = _columns(split, piece)
            attributes = _attributes(_width(piece), start, _width(piece), _shape(piece), [])
            copy = successor(piece)
            graph.insert_before(split, ir.node("Norm", [source], attributes, domain=DOMAIN, outputs=[copy]))
            ir.convenience.replace_all_uses_with(piece, copy)
    graph.remove(split, safe=True)


def _attributes(size: int, start: int, width: int, shape: list[int], steps: list[int]) -> dict[str, Any]:
    """Of a node that only copies."""
    lists = {"shape": ir.AttrInt64s("shape", shape), "after": ir.AttrInt64s("after", steps)}
    return {"vectors": 0, "centred": 0, "epsilon": 0.0, "size": size, "start": start, "width": width, **lists}


def _is_vector(value: ir.Value, size: int) -> bool:
    tensor = constant(value)
    shape = value.shape if tensor is None else tensor.shape
    return is_uniform(value, size) and tuple(shape or ()) == (size,)


def _is_of_columns(split: ir.Node) -> bool:
    """Whether it cuts the last axis, into pieces that the kernel can all take."""
    if not all(_width(piece) and _shape(piece) and not piece.is_graph_output() for piece in split.outputs):
        return False
    return split.attributes.get_int("axis", 0) in (-1, len(_shape(split.outputs[0])) - 1)


def _columns(split: ir.Node, piece: ir.Value) -> tuple[ir.Value, int]:
    """The tensor that it is a piece of, and its first column there."""
    source = split.inputs[0]
    assert source is not None
    return source, sum(map(_width, split.outputs[: piece.index()]))


def _width(value: ir.Value) -> int:
    """Of an fp32 tensor's last axis. 0 if it is unknown, or is one that the kernel cannot take."""
    width = value.shape[-1] if value.shape and value.dtype == ir.DataType.FLOAT else None
    return width if isinstance(width, int) and width % 16 == 0 else 0


def _shape(value: ir.Value) -> list[int]:
    """With -1 for the axis that varies. Empty unless just one does."""
    shape = [size if isinstance(size, int) else -1 for size in value.shape or ()]
    return shape if shape.count(-1) == 1 and 0 not in shape else []
