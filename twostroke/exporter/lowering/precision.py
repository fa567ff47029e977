"""Makes single nodes of a 16-bit graph compute in fp32, between Casts. Every value must have its dtype already."""

import onnx
import onnx_ir as ir

from twostroke.bundle.nodes import NARROW_TYPES
from twostroke.bundle.targets import Target
from twostroke.exporter.dtypes import is_mixed_norm, is_plain
from twostroke.exporter.ops import Ops, copy_type

_PRODUCTS = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "RNN", "GRU", "LSTM"}

# Those that onnxruntime's CUDA provider has a bf16 kernel for. Any other fails the load, where fp16 would fall back.
CUDA_BF16_OPERATORS = {
    *("Abs", "Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Pow", "Sign", "Sqrt", "Sub", "Sum"),
    *("Cos", "Erf", "Exp", "Sin", "Tanh", "IsInf", "IsNaN", "Cast", "Where"),
    *("Gelu", "HardSigmoid", "HardSwish", "Relu", "Sigmoid", "Softmax", "Softplus", "Softsign"),
    *("ArgMax", "ArgMin", "ReduceMean", "ReduceSum", "LayerNormalization", "LpNormalization", "RMSNormalization"),
    *("Attention", "AveragePool", "Conv", "Gemm", "MatMul", "RotaryEmbedding"),
    *("Concat", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Trilu", "Unsqueeze"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
}


def avoid_missing_kernels(model: ir.Model, target: Target) -> None:
    """Such a node is as torch's own, which widens its operands and rounds its result."""
    for node in list(model.graph.all_nodes()):
        if node.domain or not is_plain(node):
            continue
        takes_bf16 = any(value is not None and value.dtype == ir.DataType.BFLOAT16 for value in node.inputs)
        if is_mixed_norm(node) or (takes_bf16 and not _has_bf16_kernel(node.op_type, target)):
            _compute_in_fp32(node)


def sum_in_fp32(model: ir.Model) -> None:
    """TensorRT may sum an fp16 product in fp16. bf16 has no such kernels.

    It folds the Casts into one product of the same 16-bit or quantized weights, with fp32 sums. If two products share
    a Cast, or a bias is added between the Casts, it stores the weights in fp32 instead. So merge no Casts after this.
    """
    for node in list(model.graph.all_nodes()):
        if node.op_type in _PRODUCTS and not node.domain and node.outputs[0].dtype == ir.DataType.FLOAT16:
            if node.op_type == "Gemm":
                _add_the_bias_after(node)
            _compute_in_fp32(node)


def _has_bf16_kernel(op_type: str, target: Target) -> bool:
    if target.backend == "onnxruntime":
        return op_type in CUDA_BF16_OPERATORS
    return any("tensor(bfloat16)" in each.types for each in onnx.defs.get_schema(op_type, target.opset).inputs)


def _add_the_bias_after(gemm: ir.Node) -> None:
    if len(gemm.inputs) < 3 or gemm.inputs[2] is None or gemm.attributes.get_float("beta", 1.0) != 1:
        return
    assert gemm.graph is not None
    total = Ops(gemm.graph, gemm).Add(gemm.outputs[0], gemm.inputs[2])
    _put_after(gemm.outputs[0], total)
    gemm.resize_inputs(2)


def _compute_in_fp32(node: ir.Node) -> None:
    graph = node.graph
    assert graph is not None
    ops = Ops(graph)  # without the node's metadata: parity would take these Casts for the module's outputs
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype in NARROW_TYPES:
            wide = ops.Cast(value, to=ir.DataType.FLOAT)
            wide.type = ir.TensorType(ir.DataType.FLOAT)
            node.replace_input_with(index, wide)
    for output in node.outputs:
        if output.dtype in NARROW_TYPES:
            _put_after(output, ops.Cast(output, to=output.dtype))
            output.type = ir.TensorType(ir.DataType.FLOAT)


def _put_after(old: ir.Value, new: ir.Value) -> None:
    """`new` is computed from `old`, its node's first input, and takes its place for every other reader."""
    node = new.producer()
    assert node is not None
    copy_type(new, old)
    if old.is_graph_output():
        name = old.name
        old.name = f"{name}.before_{node.op_type}"
        new.name = name
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    node.replace_input_with(0, old)
