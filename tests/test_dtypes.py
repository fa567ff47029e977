"""A GPU's graph is checked for its types as it is written. The CPU runs only a copy of it in fp32."""

import onnx_ir as ir
import pytest
from onnx_ir.passes.common import NameFixPass

from tests.cpu.graphs import Sketch
from tests.families import family
from twostroke import UnsupportedModelError
from twostroke.bundle.targets import CUDA, TENSORRT
from twostroke.export import export_model
from twostroke.exporter.dtypes import check_dtypes, infer_dtypes
from twostroke.exporter.lowering import precision

BF16 = ir.DataType.BFLOAT16


@pytest.fixture
def sketch(tmp_path):
    return Sketch(tmp_path)


def model_of(sketch):
    model = ir.Model(sketch.graph, ir_version=10)
    model.graph.sort()
    NameFixPass()(model)
    return model


@pytest.mark.full
def test_export_refuses_a_norm_of_mixed_types(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "avoid_missing_kernels", lambda *_: None)
    with pytest.raises(UnsupportedModelError, match=r"ill-typed at a RMSNormalization in .*layers\.0.*BFLOAT16"):
        export_model(family("gemma2"), tmp_path / "out", "cuda", dtype="bf16", tokenizer=False)
    assert not (tmp_path / "out").exists()


def test_a_clash_is_found_behind_a_node_that_onnx_does_not_know(sketch):
    (attended,) = sketch.ops.node("MultiHeadAttention", [sketch.input("x", 2, 8, dtype=BF16)], {}, "com.microsoft")
    sketch.ops.Mul(sketch.ops.Neg(attended), sketch.input("y", 8))
    with pytest.raises(UnsupportedModelError, match="ill-typed at a Mul"):
        check_dtypes(model_of(sketch))


def test_a_declared_dtype_must_be_the_one_that_the_node_gives(sketch):
    sketch.ops.Neg(sketch.input("x", 8, dtype=BF16)).type = ir.TensorType(ir.DataType.FLOAT)
    with pytest.raises(UnsupportedModelError, match="gives BFLOAT16 where FLOAT is read"):
        check_dtypes(model_of(sketch))


@pytest.mark.parametrize(
    ("target", "op_type", "attributes", "widened"),
    [
        (CUDA, "Floor", {}, True),
        (CUDA, "Tanh", {}, False),
        (TENSORRT, "Floor", {}, False),
        (TENSORRT, "Einsum", {"equation": "i->i"}, True),  # which ONNX does not define for bf16
    ],
)
def test_only_a_node_without_a_bf16_kernel_computes_in_fp32(sketch, target, op_type, attributes, widened):
    (result,) = sketch.ops.node(op_type, [sketch.input("x", 8, dtype=BF16)], attributes)
    result.name = "result"
    result.type = ir.TensorType(BF16)
    sketch.graph.outputs.append(result)
    model = model_of(sketch)
    infer_dtypes(model)
    precision.avoid_missing_kernels(model, target)
    check_dtypes(model_of(sketch))
    assert [node.op_type for node in model.graph] == (["Cast", op_type, "Cast"] if widened else [op_type])
    assert [(value.name, value.dtype) for value in model.graph.outputs] == [("result", BF16)]
