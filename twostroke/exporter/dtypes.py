"""The dtype of every tensor in a graph, and the check that they fit together.

The CPU checks a GPU's graph with every tensor widened to fp32, which hides any clash between 16 and 32 bits. onnx's own
checker is no help: it stops reporting at the first node that is not a standard one.
"""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from twostroke.bundle.nodes import holds_a_graph
from twostroke.errors import UnsupportedModelError, summary

# onnx lets their weights differ from their rows, and onnxruntime's CUDA provider does not.
_NORMS = {"RMSNormalization", "LayerNormalization"}


class _IllTypedError(Exception):
    pass


def infer_dtypes(model: ir.Model) -> None:
    """Gives a dtype to the values that passes have added without one."""
    for node in model.graph.all_nodes():
        if all(output.type is not None for output in node.outputs):
            continue
        try:
            inferred = _output_dtypes(node, model)
        except _IllTypedError:
            continue  # a pass may yet mend it
        for output, dtype in zip(node.outputs, inferred, strict=False):
            if output.type is None and dtype is not None:
                output.type = ir.TensorType(dtype)


def check_dtypes(model: ir.Model) -> None:
    infer_dtypes(model)
    for node in model.graph.all_nodes():
        try:
            for output, dtype in zip(node.outputs, _output_dtypes(node, model), strict=False):
                if dtype is not None and dtype != output.dtype:
                    raise _IllTypedError(f"it gives {dtype} where {output.dtype} is read")
        except _IllTypedError as error:
            module = node.metadata_props.get("module") or "the model"
            raise UnsupportedModelError(
                f"its graph is ill-typed at a {node.op_type} in {module} ({error}). Export it in another dtype"
            ) from error


def is_mixed_norm(node: ir.Node) -> bool:
    return node.op_type in _NORMS and len({value.dtype for value in node.inputs if value is not None}) > 1


def is_plain(node: ir.Node) -> bool:
    """Whether it holds no graph, and takes only tensors whose dtypes are known."""
    takes_tensors = all(isinstance(value.type, ir.TensorType) for value in node.inputs if value is not None)
    return takes_tensors and not holds_a_graph(node)


def _output_dtypes(node: ir.Node, model: ir.Model) -> Sequence[ir.DataType | None]:
    """Empty if there is no telling."""
    inputs = [value for value in node.inputs if value is not None]
    if not is_plain(node):
        return []
    if node.domain:  # attention, experts and rounded products: each gives what its first input holds
        return [output.dtype or inputs[0].dtype for output in node.outputs]
    if is_mixed_norm(node):
        raise _IllTypedError(f"it mixes {inputs[0].dtype} and {inputs[1].dtype}")

    types = {value.name or "": onnx.helper.make_tensor_type_proto(int(value.dtype or 0), None) for value in inputs}
    schema = onnx.defs.get_schema(node.op_type, model.opset_imports[""])
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        if "ShapeInferenceError" in str(error):  # it was given no shapes
            return []
        raise _IllTypedError(summary(error)) from error
    codes = [inferred.get(output.name or "", onnx.TypeProto()).tensor_type.elem_type for output in node.outputs]
    return [ir.DataType(code) if code else None for code in codes]
