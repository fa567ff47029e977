"""Parity must be able to fail: each test plants a fault."""

import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest

from tests.families import FAMILIES, family
from tests.helpers import edit_graph, reseal, stored_weight
from tests.tiny import tiny_model
from twostroke import TwostrokeError
from twostroke.bundle.reference import Reference
from twostroke.parity import check
from twostroke.parity.report import Row, measure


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


def test_figures_on_known_numbers():
    same, logits = np.float32([0, -4]), np.log(np.float32([0.5, 0.5])) - 1
    figures = measure([Row(0, 0, 0, same, same), Row(3, 1, 2, logits, logits + np.float32([0, np.log(3)]))], 0.1)
    assert figures.max_abs_error == pytest.approx(np.log(3))
    assert figures.mean_abs_error == pytest.approx(np.log(3) / 4)
    assert figures.max_rel_error == pytest.approx(np.log(3) / (1 + np.log(2)))
    assert (figures.mismatch_ratio, figures.top1_agreement) == (0.25, 0.5)
    assert figures.max_kl == pytest.approx(0.5 * np.log(4 / 3))
    assert (figures.worst.step, figures.worst.sequence, figures.worst.token, figures.worst.token_id) == (3, 1, 2, 1)
