"""Parity must be able to fail: each test plants a fault."""

import copy
import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import torch
from polygraphy.comparator import RunResults

from tests.families import FAMILIES, family
from tests.helpers import edit_graph, reseal, stored_weight
from tests.tiny import tiny_model
from twostroke import TwostrokeError
from twostroke.bundle.reference import Reference
from twostroke.parity import assert_parity, check, compare


def attention(graph):
    return [node for node in graph if node.op_type in ("GroupQueryAttention", "TwostrokeAttention")][-1]


def swap_keys_and_values(graph):
    node = attention(graph)
    key, value = node.inputs[1:3]
    node.replace_input_with(1, value)
    node.replace_input_with(2, key)


def test_a_sound_bundle_passes(exported, cli):
    status, out, _ = cli("parity", exported(), "--json")
    report = json.loads(out)
    assert (status, report["passed"], report["first_divergence"]) == (0, True, None)
    assert 0 < report["max_rel_error"] < report["tolerance"] == 1e-4
    assert (report["top1_agreement"], report["mismatch_ratio"]) == (1, 0)
    assert report["steps"] > 24
    assert "PASSED" in cli("parity", exported())[1]


@pytest.mark.parametrize("change", [0.5, np.nan])
def test_one_changed_weight_fails(bundle, cli, change):
    stored_weight(bundle, "layers.1.mlp.down_proj")[3, 5] += change
    reseal(bundle)
    status, out, _ = cli("parity", bundle, "--json")
    report = json.loads(out)
    assert (status, report["passed"], report["first_divergence"]["step"]) == (1, False, 0)
    assert report["mismatch_ratio"] > 0


def test_no_error_of_torchs_own_lets_zeros_pass(bundle):
    reference = Reference.load(bundle / "reference.npz")
    reference.torch_errors[:] = 5
    reference.save(bundle / "reference.npz")
    stored_weight(bundle, "lm_head")[:] = 0
    reseal(bundle)
    report = check(bundle)
    assert (report.passed, report.weights_intact, report.max_rel_error) == (False, True, 1)


def test_a_changed_weight_that_no_compared_token_reaches_fails(bundle):
    compared = np.concatenate([case.token_ids for case in Reference.load(bundle / "reference.npz").cases])
    stored_weight(bundle, "embed_tokens")[np.setdiff1d(range(320), compared)[0], 0] += 1
    report = check(bundle)
    assert (report.passed, report.weights_intact, report.first_divergence) == (False, False, None)
    assert "changed since the export" in str(report)


@pytest.mark.parametrize("file", ["prefill.onnx", "decode.onnx"])
@pytest.mark.parametrize(("name", "target", "dtype"), [("qwen3", "cpu", "fp32"), ("qwen3_moe", "tensorrt", "bf16")])
def test_swapped_keys_and_values_in_either_graph_fail(exported, tmp_path, file, name, target, dtype):
    bundle = shutil.copytree(exported(name, target, dtype), tmp_path / "bundle")
    edit_graph(bundle, file, swap_keys_and_values)
    report = check(bundle, backend="onnxruntime")
    assert not report.passed
    assert (report.first_divergence.step == 0) == (file == "prefill.onnx")


def test_a_window_that_is_off_by_one_fails(exported, tmp_path):
    def widen(graph):
        node = attention(graph)
        node.attributes.add(ir.AttrInt64("local_window_size", node.attributes["local_window_size"].value + 1))

    bundle = shutil.copytree(exported("mistral"), tmp_path / "bundle")
    edit_graph(bundle, "decode.onnx", widen)
    assert not check(bundle).passed


def test_against_a_live_model(exported, tmp_path, cli):
    family("llama").save_pretrained(tmp_path)
    assert cli("parity", exported(), "--against", tmp_path)[0] == 0
    assert not check(exported(), against=tiny_model("llama", seed=1, **FAMILIES["llama"][1])).passed
    with pytest.raises(TwostrokeError, match="vocabulary"):
        check(exported(), against=family("gpt2"))


def test_a_backend_that_cannot_run_is_no_pass(exported, cli):
    status, out, err = cli("parity", exported("llama", "tensorrt"))
    assert (status, out) == (1, "")
    assert "was not run" in err


@pytest.mark.parametrize(
    ("name", "weight", "module"),
    [
        ("llama", "layers.1.self_attn.o_proj", "model.layers.1.self_attn.o_proj"),
        ("llama", "layers.1.mlp.down_proj", "model.layers.1.mlp.down_proj"),
        ("llama", "layers.1.post_attention_layernorm", "model.layers.1.post_attention_layernorm"),
        ("llama", "layers.0.self_attn.q_proj", "model.layers.0.self_attn.q_proj"),
        ("gpt2", "h.1.ln_1.bias", "transformer.h.1.ln_1"),
        ("gpt2", "h.0.mlp.c_fc.weight", "transformer.h.0.mlp.c_fc"),
    ],
)
def test_the_module_with_a_changed_weight_is_named(exported, tmp_path, name, weight, module):
    bundle = shutil.copytree(exported(name), tmp_path / "bundle")
    stored_weight(bundle, weight).flat[5] += 0.5
    first = check(bundle, against=family(name)).first_divergence
    assert (first.step, first.layer, first.module) == (0, int(module.split(".")[2]), module)


def test_a_fault_in_a_merged_projection_is_named_from_the_command_line(exported, tmp_path, cli):
    other = copy.deepcopy(family("llama"))
    other.model.layers[1].self_attn.v_proj.weight.data[3, 5] += 0.5
    other.save_pretrained(tmp_path)
    report = json.loads(cli("parity", exported(), "--against", tmp_path, "--json")[1])
    assert report["first_divergence"] == {"step": 0, "layer": 1, "module": "model.layers.1.self_attn.v_proj"}
    assert [error > 1e-4 for error in report["error_by_layer"].values()] == [False, True]


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_a_fault_in_decodes_attention_alone_is_named(exported, tmp_path, target):
    bundle = shutil.copytree(exported("llama", target), tmp_path / "bundle")
    edit_graph(bundle, "decode.onnx", lambda graph: attention(graph).attributes.add(ir.AttrFloat32("scale", 0.13)))
    with pytest.raises(AssertionError, match=r"step [1-9]\d*, block 1, model\.layers\.1\.self_attn\n"):
        assert_parity(bundle, family("llama"), "onnxruntime")


def test_the_page_keeps_prompts_as_text_and_the_tensors_open_in_polygraphy(bundle, tmp_path):
    stored_weight(bundle, "layers.1.mlp.down_proj")[:] = 0
    prompt = '<script src="x">alert("北京")</script> {{ 7 * 7 }}'
    report = check(
        bundle, family("llama"), prompts=[prompt], report=tmp_path / "r.html", save_outputs=tmp_path / "r.json"
    )
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert report.diverging_tokens
    assert "&lt;script src=&#34;x&#34;&gt;alert(&#34;北京&#34;)&lt;/script&gt; {{ 7 * 7 }}" in page
    assert not any(markup in page for markup in ("<script", "<link", "http:", "https:"))
    saved, worst = RunResults.load(str(tmp_path / "r.json")), report.worst
    assert saved["torch"][worst.step][worst.output][worst.index] == worst.expected
    assert saved["as served"][worst.step][worst.output][worst.index] == pytest.approx(worst.found, abs=1e-4)


def test_compare_on_known_numbers():
    expected = np.float32([[0, -4], [-1, -1]])
    figures = compare(torch.tensor(expected + np.float32([[0, 0], [0, np.log(3)]])), expected, 0.1)
    assert not figures
    assert (figures.max_abs_error, figures.mean_abs_error) == pytest.approx((np.log(3), np.log(3) / 4))
    assert figures.max_rel_error == pytest.approx(np.log(3) / 4)
    assert (figures.mismatch_ratio, figures.top1_agreement, figures.worst.index) == (0.25, 0.5, (1, 1))
    assert figures.max_kl == pytest.approx(0.5 * np.log(4 / 3))


@pytest.mark.parametrize(
    ("found", "expected", "passed"),
    [
        ([1.00001, -np.inf], [1.0, -np.inf], True),
        (torch.ones(2, dtype=torch.bfloat16), [1.0, 1.0], True),
        (3.0, 3.0, True),
        ([[1.0, 1.0]], [1.0, 1.0], False),
        ([np.nan], [1.0], False),
        ([np.nan], [np.nan], False),
        ([1.0, 0.0], [1.0, -np.inf], False),
        ([1.1, -1e9], [1.0, -1e9], False),
        ([1 + 1j], [1 + 9j], False),
        ([10**6 + 1], [10**6], False),
    ],
)
def test_compare_fails_on_a_shape_or_a_nan_and_a_mask_does_not_blind_it(found, expected, passed):
    assert compare(found, expected).passed == passed
