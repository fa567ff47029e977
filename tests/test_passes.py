"""Each pass has its effect on a real trace. test_families.py holds the rewritten graphs to torch's answers."""

from collections import Counter

import onnx
import onnx_ir as ir
import pytest

from tests.cpu.graphs import Sketch, op_types, unchained
from tests.families import family
from tests.tiny import tiny_model
from twostroke.cpu_kernels.self_test.cases import normal
from twostroke.export import export_model
from twostroke.exporter import products
from twostroke.parity import check


@pytest.fixture
def graph(exported):
    return lambda name, file="decode.onnx", target="cpu": ir.load(exported(name, target) / file).graph


def attention(graph):
    return [node for node in graph if node.op_type == "GroupQueryAttention"]


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_no_weight_is_transposed_at_run_time(graph, name, target):
    transposes = [node for node in graph(name, target=target) if node.op_type == "Transpose"]
    assert not [node for node in transposes if node.inputs[0].is_initializer()]


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_a_block_is_four_products_with_rope_inside_attention(graph, name):
    decode = graph(name)
    counts = Counter(node.op_type for node in decode)
    assert counts["MatMul"] + counts["Gemm"] == 2 * 4 + 1
    assert counts["RotaryEmbedding"] == counts["Transpose"] == 0
    for node in attention(decode):
        assert node.attributes["do_rotary"].value == 1
        assert node.inputs[1:3] == (None, None)


def test_partial_rope_stays_outside_attention(graph):
    assert not any("do_rotary" in node.attributes for node in attention(graph("gpt_neox")))


def test_no_reshape_is_left_inside_a_block(graph):
    reshaped = [
        node.metadata_props.get("module", "") for node in graph("gpt2", "prefill.onnx") if node.op_type == "Reshape"
    ]
    assert not [module for module in reshaped if ".h.1." in module]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_only_the_rows_that_want_logits_go_through_the_last_mlp(graph, name):
    prefill = graph(name, "prefill.onnx")
    (indices,) = (value for value in prefill.inputs if value.name == "logit_indices")
    reached = list(indices.consumers())
    for node in reached:
        reached += [successor for successor in node.successors() if successor not in reached]
    products = [node.metadata_props["module"] for node in reached if node.op_type in ("MatMul", "Gemm")]
    assert sum(".1.mlp." in module for module in products) == 2


@pytest.mark.parametrize("name", ["llama", "gpt2"], ids=["own", "tied"])
def test_the_head_reads_the_norm_and_writes_the_logits_itself(graph, name):
    head = graph(name, "prefill.onnx").outputs[0].producer()
    assert head.op_type in ("MatMul", "Gemm")
    assert head.inputs[0].producer().op_type.endswith("Normalization")


@pytest.mark.parametrize(
    ("op_type", "attributes", "is_product"),
    [
        ("MatMul", {}, True),
        ("Gemm", {"transB": 1}, True),
        ("Gemm", {"alpha": 2.0}, False),
        ("Gemm", {"beta": 0.5}, False),
        ("Gemm", {"transA": 1}, False),
    ],
)
def test_only_a_plain_product_is_opaque_and_it_lowers_to_what_it_was(tmp_path, op_type, attributes, is_product):
    sketch = Sketch(tmp_path)
    sketch.ops.node(op_type, [sketch.input("rows", 8, 8), sketch.stored(normal(8, 8))], attributes)
    products.make_opaque(sketch.graph)
    assert bool(products.products_of(sketch.graph)) == is_product
    products.lower(sketch.graph)
    (node,) = sketch.graph
    assert (node.domain, node.op_type) == ("", op_type)
    assert {name: each.value for name, each in node.attributes.items()} == attributes


@pytest.mark.full
def test_a_quantized_16_bit_bundle_is_widened_once_and_so_fuses_its_norms(tmp_path):
    path = export_model(family("gpt2"), tmp_path, "cpu", dtype="bf16", quantize="int8", tokenizer=False, progress=False)
    casts = [node for node in ir.load(path / "prefill.onnx").graph if node.op_type == "Cast"]
    of_weights = [node for node in casts if node.inputs[0].is_initializer()]
    assert of_weights
    assert not [reader for node in of_weights for reader in node.successors() if reader in casts]
    assert {"LayerNormalization", "Norm"}.isdisjoint(op_types(path / "prefill.onnx"))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_gelus_constants_are_not_rounded_to_16_bits(exported, dtype):
    """The CPU computes in fp32, on the reference's own weights. A rounded constant would be the only other error."""
    assert check(exported("gpt2", "tensorrt", dtype), backend="onnxruntime", device="cpu").max_rel_error < 1e-5


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("cpu", "bf16"),
        pytest.param("cuda", "fp16", marks=pytest.mark.full),
        pytest.param("tensorrt", "bf16", marks=pytest.mark.full),
    ],
)
def test_nor_is_any_other_number(tmp_path, target, dtype):
    source = tiny_model("granite", residual_multiplier=0.22, embedding_multiplier=1.3, logits_scaling=0.7)
    path = export_model(source, tmp_path, target, dtype=dtype, tokenizer=False, progress=False)
    assert check(path, backend="onnxruntime", device="cpu").max_rel_error < 1e-5
    casts = [node for node in ir.load(path / "prefill.onnx").graph if node.op_type == "Cast"]
    in_a_residual_sum = [node for node in casts if node.metadata_props.get("module") == "model.layers.0"]
    assert bool(in_a_residual_sum) == (target != "cpu")


def test_nothing_is_transposed_around_a_convolution(exported):
    assert "Transpose" not in op_types(exported("jamba") / "prefill.onnx")


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_a_recurrent_layers_norm_and_projections_are_one_node(exported, name):
    file = exported(name) / "prefill.onnx"
    nodes = ir.from_proto(onnx.load_from_string(unchained(file))).graph
    convolution = next(node for node in nodes if node.op_type == "Convolution")
    node = convolution.inputs[5].producer()
    while node.op_type in ("Split", "Mul"):
        node = node.inputs[0].producer()
    assert node.op_type == "Linear"
    assert node.attributes["norm"].value
