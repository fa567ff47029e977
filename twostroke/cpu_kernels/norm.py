"""The norms that no product has taken in."""

import onnx_ir as ir

from twostroke.cpu_kernels.nodes import constant, substitute


def fuse_norm(node: ir.Node) -> None:
    if node.op_type not in ("LayerNormalization", "RMSNormalization") or node.domain or len(node.outputs) != 1:
        return
    rows, *vectors = filter(None, node.inputs)
    if node.attributes.get_int("axis", -1) != -1 or rows.dtype != ir.DataType.FLOAT or not rows.shape:
        return
    width = rows.shape[-1]
    if not isinstance(width, int) or width % 16:
        return
    if any(tensor is None or tuple(tensor.shape) != (width,) for tensor in map(constant, vectors)):
        return
    attributes = {
        "centred": int(node.op_type == "LayerNormalization"),
        "epsilon": node.attributes.get_float("epsilon", 1e-5),
    }
    substitute([node], "Norm", [rows, *vectors], attributes, node.outputs)
