"""`twostroke build` for a cpu bundle, and loading what it wrote on a host with no compiler."""

import json
import shutil
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest

import twostroke
from tests.cpu.compilers import compiler
from tests.cpu.folders import REFUSALS, index_of, replace_builds, with_wrong_gelu
from tests.families import family
from tests.helpers import assert_close, edit_json, reseal, stored_weight, tokens, torch_logits
from tests.test_encoders import MINILM
from twostroke.bundle import wire
from twostroke.cpu_kernels import build, library, shipping
from twostroke.errors import TwostrokeError
from twostroke.server import models
from twostroke.server.settings import Settings
from twostroke.user_cache import cache_root, sha256_of

pytestmark = pytest.mark.filterwarnings("error:twostroke")
*_, PLAIN = build.INSTRUCTION_SETS


@pytest.fixture
def folder(exported, tmp_path):
    return twostroke.build(exported(), tmp_path / "内核 folder")


def assert_right(bundle, folder):
    with twostroke.load(bundle, engines=folder) as model:
        assert_close(model.forward(tokens(20)), torch_logits(family("llama"), tokens(20)))


def test_a_host_with_no_compiler_and_no_cache_runs_the_folder(exported, folder, monkeypatch):
    assert [each["name"] for each in index_of(folder)["builds"]] == list(build.INSTRUCTION_SETS.values())
    monkeypatch.setenv("CXX", "no-such-c++")
    monkeypatch.setenv("TWOSTROKE_CACHE", "/dev/null/x")
    assert_right(exported(), folder)


def test_a_build_that_has_passed_is_not_tested_again(exported, folder, monkeypatch):
    monkeypatch.setattr(library, "find_fault", mock.Mock(side_effect=AssertionError))
    assert_right(exported(), folder)


def test_an_encoder_runs_the_folder(exported, cli, tmp_path, monkeypatch):
    with twostroke.load(exported(MINILM)) as encoder:
        expected = encoder.embed(["a text"])
    assert cli("build", exported(MINILM), "-o", tmp_path, "--device", "cpu")[0] == 0
    monkeypatch.setattr(library, "kernel_library", mock.Mock(side_effect=AssertionError))
    status, out, _ = cli("embed", exported(MINILM), "a text", "--engines", tmp_path)
    assert status == 0
    np.testing.assert_array_equal(np.float32(json.loads(out)), expected)


def test_a_server_runs_the_folder_with_its_own_default_batch(exported, folder, monkeypatch):
    load = mock.Mock(wraps=models.load)
    monkeypatch.setattr(models, "load", load)
    with models.loaded_models(Settings(bundles=(str(exported()),), load_options={"engines": folder})):
        assert load.call_args.kwargs == {"engines": folder, "max_batch": models.MAX_BATCH}


def test_parity_checks_the_shipped_graph(exported, folder, cli):
    status, out, _ = cli("parity", exported(), "--engines", folder)
    assert (status, "shipped" in out) == (0, True)

    model = ir.load(folder / shipping.GRAPH)
    for node in model.graph:
        for name in [name for name in node.attributes if name.endswith(":scale")]:
            node.attributes[name] = ir.AttrFloat32(name, 1.0)
    ir.save(model, folder / shipping.GRAPH)
    files = index_of(folder)["files"] | {shipping.GRAPH: sha256_of(folder / shipping.GRAPH)}
    edit_json(folder / shipping.INDEX, files=files)
    assert cli("parity", exported(), "--engines", folder)[0] == 1


@pytest.mark.parametrize("case", REFUSALS)
def test_an_unusable_folder_is_refused(exported, folder, case):
    damage, words = REFUSALS[case]
    damage(folder)
    with pytest.raises(TwostrokeError, match=words):
        twostroke.load(exported(), engines=folder)


def test_the_folder_of_other_weights_is_refused(bundle, folder):
    stored_weight(bundle, "down_proj")[0] += 1
    reseal(bundle)
    with pytest.raises(TwostrokeError, match="built for another bundle"):
        twostroke.load(bundle, engines=folder)


@pytest.mark.full
def test_a_build_with_wrong_answers_gives_way_to_the_next(exported, folder):
    replace_builds(folder, first=with_wrong_gelu, second=bytes)
    with pytest.warns(UserWarning, match=r"on second, more slowly: \[first\] .*Gelu tanh"):
        assert_right(exported(), folder)


def test_a_folder_with_no_sound_build_is_refused(exported, folder):
    replace_builds(folder, first=lambda _: b"no library")
    with pytest.raises(TwostrokeError, match=r"none of the kernels .* work on this machine: \[first\]"):
        twostroke.load(exported(), engines=folder)


def test_only_a_folder_of_kernels_is_replaced(exported, folder, bundle):
    (folder / shipping.GRAPH).unlink()
    assert_right(exported(), twostroke.build(exported(), folder))
    (folder / "notes.txt").touch()
    for foreign in folder, bundle:
        before = sorted(foreign.iterdir())
        with pytest.raises(TwostrokeError, match="never replaced"):
            twostroke.build(exported(), foreign)
        assert sorted(foreign.iterdir()) == before


@pytest.mark.parametrize(
    "flag", ["--engines=split", "--attention=plugin", "--max-batch=2", "--max-length=9", "--device=0", "--sm=89"]
)
def test_tensorrts_flags_are_refused_by_name(exported, cli, flag):
    status, _, err = cli("build", exported(), flag)
    assert status != 0
    assert f"{flag.partition('=')[0]} (" in err


def test_a_module_has_nothing_to_build(folder):
    with pytest.raises(TwostrokeError, match="nothing to build"):
        twostroke.build("tests/data/format-1/module")
    with pytest.raises(TwostrokeError, match="Leave out --engines"):
        twostroke.load("tests/data/format-1/module", engines=folder)


@pytest.mark.full
def test_builds_that_fail_are_left_out_and_none_is_an_error(exported, tmp_path, monkeypatch, capsys):
    path = exported()
    sound = shutil.copy(build.compile_library(PLAIN), tmp_path / "sound.so")
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-c++")
    with pytest.raises(TwostrokeError, match=r"cannot be built: .*Install g\+\+"):
        twostroke.build(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()

    monkeypatch.setenv("CXX", compiler(tmp_path / "cxx", {PLAIN: sound}))
    assert [each["name"] for each in index_of(twostroke.build(path, tmp_path / "out"))["builds"]] == ["AVX2"]
    assert "left out: [AVX-512 with VNNI, AVX-512, AVX2 with VNNI]" in capsys.readouterr().err


def test_with_no_folder_it_does_the_work_of_a_first_load(bundle, monkeypatch):
    with (bundle / "prefill.onnx").open("ab") as file:
        file.write(wire.field(6, str(bundle)))  # a doc string, so that no cache has seen this graph
    reseal(bundle)
    assert twostroke.build(bundle) == cache_root()
    monkeypatch.setattr("twostroke.cpu_kernels.rewrite.rewritten", mock.Mock(side_effect=AssertionError))
    assert_right(bundle, None)
