"""`load` runs the files that export checked, all of them from one export."""

import os
import shutil
import time
from unittest import mock

import pytest

import twostroke
from tests.helpers import edit_json, tokens
from tests.test_released_formats import FORMAT_1
from twostroke import BundleError, deploy, user_cache
from twostroke.bundle.manifest import Bundle
from twostroke.bundle.publish import publishing
from twostroke.parity import check

FILES = ["weights.bin", "prefill.onnx", "decode.onnx", "reference.npz", "tokenizer.json", "text_cases.json"]


def flip_a_bit(file):
    """In place, and with the time of the last write set back."""
    status = file.stat()
    with file.open("r+b") as opened:
        opened.seek(status.st_size // 2)
        byte = opened.read(1)[0]
        opened.seek(-1, os.SEEK_CUR)
        opened.write(bytes([byte ^ 1]))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", FILES)
def test_a_changed_file_is_refused(bundle, name):
    assert {file.name for file in bundle.iterdir()} == {*FILES, "manifest.json", "generation_config.json"}
    flip_a_bit(bundle / name)
    with pytest.raises(BundleError, match=f"{name}: it has changed"):
        twostroke.load(bundle)


def test_the_manifests_values_count_and_not_its_layout(bundle):
    edit_json(bundle / "manifest.json")
    edit_json(bundle / "generation_config.json", max_new_tokens=2, eos_token_id=None)
    assert len(twostroke.load(bundle).generate("the").token_ids) == 2
    edit_json(bundle / "manifest.json", max_length=99)
    with pytest.raises(BundleError, match=r"manifest\.json: it has changed"):
        twostroke.load(bundle)
    report = check(bundle)
    assert (report.passed, report.changed_files, report.weights_intact) == (False, ("manifest.json",), True)


@pytest.mark.parametrize("name", ["decoder", "encoder", "module"])
def test_format_1_has_its_weights_verified(tmp_path, name):
    copy = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    flip_a_bit(copy / "weights.bin")
    with pytest.raises(BundleError, match=r"weights\.bin: it has changed"):
        twostroke.load(copy)


def test_a_large_files_digest_is_remembered_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "cache"))
    file = tmp_path / "weights"
    file.write_bytes(bytes(2**22))
    now = time.time()
    with (
        mock.patch("time.time", return_value=now + 9),
        mock.patch("hashlib.file_digest", wraps=user_cache.hashlib.file_digest) as read,
    ):
        first = user_cache.file_digest(file)
        reads = sum(call.args[0].name == str(file) for call in read.call_args_list)
        assert user_cache.file_digest(file) == first
        assert sum(call.args[0].name == str(file) for call in read.call_args_list) == reads == 1
        time.sleep(0.05)  # a tick of the file system's clock
        flip_a_bit(file)
        assert user_cache.file_digest(file) == user_cache.sha256_of(file) != first
        monkeypatch.setenv("TWOSTROKE_CACHE", "/dev/null/cache")
        assert user_cache.file_digest(file) == user_cache.sha256_of(file)


@pytest.mark.parametrize(
    ("owner", "step", "winner"),
    [(Bundle, "read", "mistral"), (deploy, "verify", "llama"), (deploy, "_opened", "llama")],
)
def test_a_load_that_overlaps_a_replacement_gets_one_model_whole(exported, bundle, monkeypatch, owner, step, winner):
    expected = twostroke.load(exported(winner)).generate(tokens(5))
    exported("mistral")
    original = getattr(owner, step)

    def replace_then_go_on(*arguments):
        monkeypatch.setattr(owner, step, original)
        with publishing(bundle, lambda _: None) as staged:
            shutil.copytree(exported("mistral"), staged, dirs_exist_ok=True)
        return original(*arguments)

    monkeypatch.setattr(owner, step, replace_then_go_on)
    assert twostroke.load(bundle).generate(tokens(5)) == expected


def test_a_file_that_is_written_to_during_a_load_is_refused(bundle, monkeypatch):
    def verify_then_write(pinned, verify=deploy.verify):
        verify(pinned)
        with (bundle / "weights.bin").open("r+b") as weights:
            weights.write(bytes(64))

    monkeypatch.setattr(deploy, "verify", verify_then_write)
    with pytest.raises(BundleError, match="written to while"):
        twostroke.load(bundle)


def test_a_load_leaves_no_file_of_the_bundle_open(bundle):
    model = twostroke.load(bundle)
    opened = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]  # noqa: PTH208
    assert not [path for path in opened if path.startswith(str(model.bundle.path))]
