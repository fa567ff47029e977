"""A damaged or newer bundle, a bad flag or a prompt that does not fit gets one message, under the sanitizers."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.cpp.programs import flags, without_python
from tests.damage import DAMAGES
from tests.helpers import edit_json, reseal, stored_weight, tokens
from tests.test_released_formats import FORMAT_1
from twostroke.bundle.manifest import FORMAT_VERSION, Bundle
from twostroke.runtime import options as python_options

FILES = ["manifest.json", "prefill.onnx", "weights.bin", "tokenizer.json", "text_cases.json", "reference.npz"]


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_or_missing_file_is_named(sanitized, bundle, name):
    content = (bundle / name).read_bytes()
    for damage in DAMAGES.values():
        (bundle / name).write_bytes(damage(content))
        assert name in sanitized.error(bundle, "the")
    (bundle / name).unlink()
    assert name in sanitized.error(bundle, "the")
    os.mkfifo(bundle / name)
    assert f"{name}: it is not a file" in sanitized.error(bundle, "the")


def test_a_remembered_digest_does_not_hide_a_later_change(plain, bundle, tmp_path):
    (bundle / "large").write_bytes(bytes(5 << 20))
    reseal(bundle)
    time.sleep(0.1)  # a file that has only just been written is never remembered
    cache = tmp_path / "cache"
    assert plain.run(bundle, "the", TWOSTROKE_CACHE=str(cache)).returncode == 0
    assert any(cache.iterdir())
    before = (bundle / "large").stat()
    with (bundle / "large").open("r+b") as file:
        file.write(b"1")
    os.utime(bundle / "large", ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(0.1)
    assert "large: it has changed" in plain.error(bundle, "the", TWOSTROKE_CACHE=str(cache))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "newer than this release reads"),
        ({"format": "other"}, "another tool's"),
        ({"vocab_size": 321}, "manifest.json: it has changed"),
        ({"manifest_sha256": None}, "manifest.json: it has changed"),
    ],
)
def test_an_edited_manifest(sanitized, bundle, changes, cause):
    edit_json(bundle / "manifest.json", **changes)
    assert cause in sanitized.error(bundle, "the")


@pytest.mark.parametrize("changes", [{"layers": 7}, {"vocab_size": -1}, {"vocab_size": 10**6}, {"files": {}}])
def test_an_edited_manifest_of_format_1_which_has_no_digest(sanitized, tmp_path, changes):
    bundle = shutil.copytree(FORMAT_1 / "decoder", tmp_path / "bundle")
    edit_json(bundle / "manifest.json", **changes)
    sanitized.error(bundle, "--token-ids", "5")


def test_what_is_no_decoders_bundle(sanitized, tmp_path):
    assert "does not exist" in sanitized.error(tmp_path / "absent", "the")
    assert "is not a folder" in sanitized.error(__file__, "the")
    assert "it has no manifest.json" in sanitized.error(tmp_path, "the")
    assert "does not generate" in sanitized.error(FORMAT_1 / "encoder", "the")
    assert "tensorrt bundle" in sanitized.error(FORMAT_1 / "tensorrt", "the")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[]", "it is not a JSON object"),
        (b'{"top_k": 1,}', "it is not JSON"),
        ('{"top_k": 1}'.encode("utf-16"), "it is not JSON in UTF-8"),
        (b"[" * 10**5 + b"]" * 10**5, "nested too deeply"),
        (b'{"top_p": 2}', "top_p=2, from the model's generation_config.json, is not valid"),
        (b'{"top_k": 1.5}', "top_k=1.5, from"),
        (b'{"do_sample": "yes"}', 'do_sample="yes", from'),
        (b'{"num_beams": 4}', "num_beams=4, from"),
        (b'{"forced_eos_token_id": 9999}', "is out of range"),
        (b'{"do_sample": true, "typical_p": 0.5}', "typical_p=0.5, from"),
        (b'{"cache_implementation": "quantized"}', "cache_implementation="),
        (b'{"logprobs": true}', "logprobs=true, from"),
        (b'{"a_new_setting": 1}', "a_new_setting=1, from"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_default_that_cannot_be_honoured_is_named(sanitized, bundle, content, cause):
    (bundle / "generation_config.json").write_bytes(content)
    assert cause in sanitized.error(bundle, "the")


def test_defaults_that_python_passes_over_are_passed_over(plain, bundle):
    expected = plain.generate(bundle, ["the"])
    edit_json(bundle / "generation_config.json", **dict.fromkeys(python_options._INERT, 3), **python_options._OFF)
    assert plain.generate(bundle, ["the"]) == expected


def test_each_of_pythons_options_is_a_flag_or_is_refused_by_name(plain, exported):
    help_text = plain.run("--help").stdout
    for name in set(python_options.Options.__struct_fields__) - {"logits_processors"}:
        flag = "--" + name.replace("_", "-")
        if f"  {flag} " not in help_text:
            assert f"{flag} is not supported in C++" in plain.error(exported(), "the", f"{flag}=1")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "there is no prompt"),
        ([""], "the prompt is empty"),
        (["the", "--topk=3"], "there is no flag --topk"),
        (["the", "--max-new=3"], "there is no flag --max-new"),
        (["the", "--json=1"], "--json takes no value"),
        (["the", "--stop", "--json"], "--stop needs a value"),
        (["the", "--engines="], "the engines' path is empty"),
        (["the", "-x"], "there is no flag -x"),
        (["the", "--top-k"], "--top-k needs a value"),
        (["the", "--top-k=3x"], "--top-k takes a whole number, not '3x'"),
        (["the", "--top-k=-1"], "top_k=-1 is not valid"),
        (["the", "--max-new-tokens=99999999999"], "--max-new-tokens takes a whole number"),
        (["the", "--temperature=nan"], "--temperature takes a number"),
        (["the", "--do-sample", "--temperature=0"], "temperature must be above 0"),
        (["the", "--num-return-sequences=2"], "needs do_sample"),
        (["the", "--num-beams=2"], "num_beams=2 is not supported"),
        (["the", "--eos-token-id=320"], "eos_token_id=[320] is out of range"),
        (["the", "--logit-bias=[1]"], "--logit-bias takes"),
        (["the", '--logit-bias={"320": 1}'], "out of range"),
        (["the", "--stop="], "stop="),
        (["the", "--threads=0"], "threads must be"),
        (["the", "--max-batch=0"], "max_batch must be"),
        (["the", "--device=cuda:0"], "this is a cpu bundle"),
        (["the", "--min-new-tokens=9", "--max-new-tokens=3"], "min_new_tokens=9 asks for more"),
        (["the", "--max-length=1"], "max_length is 1"),
        (["the", "--max-new-tokens=2147483647"], "lower max_new_tokens"),
        (["the", *flags(suppress_tokens=list(range(320)))], "leave no token"),
        (["the", "fox " * 20_000], "prompt 2 of 2: the prompt has"),
        ([b"caf\xe9"], "UTF-8"),
        (["--token-ids", "5 x"], "'x' is none"),
        (["--token-ids", "5 320"], "token id 320 is out of range"),
        (["--token-ids", "5 -1"], "token id -1 is out of range"),
        (["--prompts-file=/"], "Is a directory"),
        (["--prompts-file=/dev/null"], "is empty"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_arguments(sanitized, exported, arguments, cause):
    assert cause in sanitized.error(exported(), *arguments)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("prompts.txt", "the fox".encode("utf-16"), "UTF-16"),
        ("prompts.jsonl", b'"the"\n{"messages": []}', "line 2 of"),
        ("prompts.txt", b"the\n\ncaf\xe9", "line 3 of"),
        ("prompts.jsonl", b"[1.5]", "is not a JSON string or a list of token ids"),
    ],
)
def test_a_bad_prompts_file(sanitized, exported, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in sanitized.error(exported(), "--prompts-file", tmp_path / name)


def test_the_context_fills_to_its_last_token_and_no_further(sanitized, exported):
    holds = Bundle.open(exported()).manifest.max_length
    (row,) = sanitized.generate(exported(), [tokens(holds - 1)])
    assert len(row["token_ids"]) == 1
    for count in holds, holds + 1:
        message = sanitized.error(exported(), "--token-ids", " ".join(map(str, tokens(count))))
        assert f"the prompt has {count} tokens" in message
        assert f"this model holds {holds}" in message


def test_nan_logits_never_become_a_token(sanitized, bundle):
    stored_weight(bundle, "norm")[0] = np.nan
    reseal(bundle)
    assert "NaN or infinite logits" in sanitized.error(bundle, "the")


def test_output_that_cannot_be_written_is_a_failure(plain, exported):
    with Path("/dev/full").open("w") as full:
        run = subprocess.run(
            [plain.program, exported(), "the"], stdout=full, stderr=subprocess.PIPE, env=without_python()
        )
    assert run.returncode == 1
    assert b"cannot write the output" in run.stderr
