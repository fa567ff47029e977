import json
import os
import shutil

import numpy as np
import onnxruntime as ort
import pytest

import twostroke
from tests.families import family
from tests.helpers import assert_close, assert_state_is_the_graphs, edit_json, python, reseal, tokens, torch_logits


@pytest.mark.parametrize("file", ["prefill.onnx", "decode.onnx"])
@pytest.mark.parametrize(("target", "cache_shape"), [("cpu", (1, 2, 16, 64)), ("tensorrt", (1, 16, 2, 64))])
def test_graphs_run_in_plain_onnxruntime(exported, file, target, cache_shape):
    session = ort.InferenceSession(exported("llama", target) / file)
    outputs = [output.name for output in session.get_outputs()]
    cache = {name.replace("present", "past"): np.zeros(cache_shape, np.float32) for name in outputs[1:]}
    assert len(cache) == 4
    for position, token in enumerate(tokens(3)):
        indices = {"input_ids": [token], "position_ids": [position], "cached_lengths": [position]}
        indices |= {"query_offsets": [0, 1], "logit_indices": [0], "page_table": [[0]]}
        feed = {each.name: np.int32(indices[each.name]) for each in session.get_inputs() if each.name not in cache}
        logits, *present = session.run(None, feed | cache)
        cache = dict(zip(cache, present, strict=True))
    assert_close(logits, torch_logits(family("llama"), tokens(3))[-1:])


@pytest.mark.parametrize(
    ("target", "dtype"), [("cpu", "fp32"), ("cpu", "bf16"), ("cuda", "fp16"), ("tensorrt", "fp32")]
)
def test_the_manifest_lists_the_graphs_state(exported, target, dtype):
    assert_state_is_the_graphs(exported("llama", target, dtype))


def test_a_kind_of_state_that_no_backend_holds_is_refused(bundle):
    first, *others = json.loads((bundle / "manifest.json").read_text())["state"]
    edit_json(bundle / "manifest.json", state=[first | {"kind": "written once"}, *others])
    with pytest.raises(twostroke.BundleError, match=r"written once.*state\[0\]\.kind"):
        twostroke.load(bundle)


def test_graphs_hold_no_path_of_the_exporting_machine(exported):
    for file in ("prefill.onnx", "decode.onnx", "manifest.json"):
        assert b".py" not in (exported() / file).read_bytes()
        assert os.fsencode(exported().parent) not in (exported() / file).read_bytes()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda b: os.truncate(b / "weights.bin", 1000), r"weights\.bin.*truncated"),
        (lambda b: os.truncate(b / "decode.onnx", 1000), r"decode\.onnx.*truncated"),
        (lambda b: os.truncate(b / "manifest.json", 100), r"manifest\.json.*truncated"),
        (lambda b: (b / "tokenizer.json").unlink(), r"tokenizer\.json.*missing"),
        (lambda b: (b / "manifest.json").unlink(), "not a twostroke bundle"),
        (lambda b: (b / "manifest.json").write_text('{"name": "an app"}'), "another tool's"),
        (lambda b: edit_json(b / "manifest.json", format_version=3, layers="new"), "newer.*Upgrade"),
        (lambda b: edit_json(b / "manifest.json", vocab_size="many"), "vocab_size"),
        (lambda b: ((b / "prefill.onnx").write_bytes(b"\xff" * 99), reseal(b)), r"prefill\.onnx"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_foreign_or_newer_bundle_is_named(bundle, damage, words):
    damage(bundle)
    with pytest.raises(twostroke.BundleError, match=words):
        twostroke.load(bundle)


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_a_bundle_works_moved_read_only_linked_offline_and_without_torch(exported, tmp_path, target):
    store, linked = shutil.copytree(exported("llama", target), tmp_path / "store"), tmp_path / "我的 bundle"
    linked.mkdir()
    for file in list(store.iterdir()):  # as a hub's cache lays files out
        blob = file.rename(store / f"blob-{len(list(linked.iterdir()))}")
        blob.chmod(0o444)
        (linked / file.name).symlink_to(blob)
    linked.chmod(0o555)
    code = """
import twostroke, twostroke.parity
assert twostroke.parity.check(sys.argv[1], backend="onnxruntime").passed
print(twostroke.load(sys.argv[1], "onnxruntime").generate("the fox").token_ids)"""
    absent = ["torch", "transformers", "onnxscript"]
    run = python(code, linked, without=absent, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert run.stdout.strip() == str(twostroke.load(exported()).generate("the fox").token_ids), run.stderr
    assert not run.stderr
