"""Each pass has its effect on a real trace. test_families.py holds the rewritten graphs to torch's answers."""

from collections import Counter

import onnx_ir as ir
import pytest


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
