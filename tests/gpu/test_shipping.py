"""Building for an architecture, and running what was shipped on a host that has no compiler."""

import hashlib
import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import tensorrt_rtx as trt

import twostroke
from tests.damage import DAMAGES
from tests.gpu.test_setup import set_driver, stub_driver  # noqa: F401
from tests.helpers import edit_json, tokens
from twostroke.errors import TwostrokeError, UnavailableError
from twostroke.plugins import compile as compiler
from twostroke.plugins import nvcc
from twostroke.runtime.backends.tensorrt import library, shipping

SMALL = {"engines": "shared", "max_batch": 2, "max_length": 19}


@pytest.fixture(scope="module")
def path(exported):
    return exported("llama", "tensorrt")


@pytest.fixture
def ship(machine, path, tmp_path):
    """Builds on a machine that has no GPU."""

    def build(**options):
        with machine.own_cache():
            return twostroke.build(path, tmp_path / "engines", **SMALL, **options)

    return build


@pytest.fixture
def host(machine, tmp_path):
    """A new process on a machine with a GPU, no kernels in its cache, and no program in reach."""

    @contextmanager
    def arrive():
        with machine.plugged_in(), pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", "")
            patch.delenv("CUDA_HOME", raising=False)
            patch.setattr(nvcc, "TOOLKIT", tmp_path)
            patch.setattr(nvcc, "sys", SimpleNamespace(path=[]))  # where it looks for wheels
            patch.setattr(library, "kernel_library", compiler.kernel_library)
            patch.setattr(library.load_tensorrt(), "_kernels", {})
            yield

    yield arrive
    machine.driver.reset()


def listed_kernels(folder):
    return json.loads((folder / "engines.json").read_text())["kernels"]


def test_sm_reaches_the_builder_the_kernels_and_the_index(machine, path, cli, tmp_path, monkeypatch):
    capabilities = []
    compiled = []

    def build(builder, network, config, real=trt.Builder.build_serialized_network):
        capabilities.extend(map(config.get_compute_capability, range(config.num_compute_capabilities)))
        return real(builder, network, config)

    def kernel_library(sm, _, real=shipping.kernel_library):
        compiled.append(sm)
        return real(sm)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", build)
    monkeypatch.setattr(shipping, "kernel_library", kernel_library)
    with machine.own_cache():
        for sm in 86, 120:  # the second replaces the first
            assert cli("build", path, "-o", tmp_path, "--sm", sm, "--engines", "shared", "--max-length", 18)[0] == 0
    assert capabilities == [trt.ComputeCapability.SM86, trt.ComputeCapability.SM120]
    assert compiled == [86, 120]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["engines.json", "kernels-sm120.so", "shared.engine"]
    digest = hashlib.sha256((tmp_path / "kernels-sm120.so").read_bytes()).hexdigest()
    assert listed_kernels(tmp_path) == [{"sm": 120, "cuda": 13, "sha256": digest}]
    with machine.plugged_in(), pytest.raises(TwostrokeError, match="are for sm_120, not Stand-in, sm_89"):
        twostroke.load(path, engines=tmp_path)


@pytest.mark.parametrize(
    ("sm", "words"),
    [(90, "does not support sm_90.*pip install tensorrt"), *((sm, "80 or more") for sm in (75, 8.9, "89", True))],
)
def test_an_sm_that_cannot_be_built_for_is_refused(ship, sm, words):
    with pytest.raises(TwostrokeError, match=words):
        ship(sm=sm)


def test_sm_must_be_that_of_the_gpu(gpu, path):
    with pytest.raises(TwostrokeError, match="sm_86 was asked for, and Stand-in is sm_89"):
        twostroke.build(path, sm=86)
    assert twostroke.build(path, sm=89, **SMALL) == twostroke.build(path, **SMALL)


@pytest.mark.parametrize("sm", [89, None])
def test_a_host_with_no_compiler_runs_what_was_shipped(ship, host, path, sm):
    expected = twostroke.load(path, "onnxruntime").generate(tokens(5), max_new_tokens=4).token_ids
    folder = ship(sm=sm)
    assert [each["sm"] for each in listed_kernels(folder)] == ([sm] if sm else [80, 120])
    with host(), twostroke.load(path, engines=folder) as model:
        for file in folder.glob("*.so"):
            file.write_bytes(b"")  # a library that is mapped from its file would not survive this
        assert model.generate(tokens(5), max_new_tokens=4).token_ids == expected


@pytest.mark.full
def test_a_model_with_no_attention_ships_its_kernels_too(machine, host, exported, tmp_path):
    path = exported("mamba2", "tensorrt")
    with machine.own_cache():
        folder = twostroke.build(path, tmp_path / "engines", sm=89, **SMALL)
    assert [each["sm"] for each in listed_kernels(folder)] == [89]
    expected = twostroke.load(path, "onnxruntime").generate(tokens(5), max_new_tokens=4).token_ids
    with host(), twostroke.load(path, engines=folder) as model:
        assert model.generate(tokens(5), max_new_tokens=4).token_ids == expected


def test_other_kernels_are_checked_anew(ship, host, path, capsys):
    folder = ship(sm=89)
    with host():
        twostroke.load(path, engines=folder).close()
    replace_kernels(folder, (folder / "kernels-sm89.so").read_bytes() + b"\0")
    for first in True, False:
        capsys.readouterr()
        with host():
            twostroke.load(path, engines=folder).close()
        assert ("checking" in capsys.readouterr().err) == first


def replace_kernels(folder, content):
    (folder / "kernels-sm89.so").write_bytes(content)
    (entry,) = listed_kernels(folder)
    edit_json(folder / "engines.json", kernels=[entry | {"sha256": hashlib.sha256(content).hexdigest()}])


@pytest.mark.parametrize("damage", [*DAMAGES, "missing"])
def test_damaged_kernels_are_never_loaded(ship, host, path, damage):
    file = ship(sm=89) / "kernels-sm89.so"
    if damage == "missing":
        file.unlink()
    else:
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
    with host(), pytest.raises(TwostrokeError, match=r"kernels-sm89\.so.* Copy"):
        twostroke.load(path, engines=file.parent)


def test_kernels_that_the_host_cannot_run_give_way_to_its_own(machine, ship, host, path, set_driver, monkeypatch):  # noqa: F811
    folder = ship(sm=89)
    monkeypatch.setattr(library.load_tensorrt(), "cuda", 12)
    set_driver(12080)
    with host(), pytest.raises(UnavailableError, match=r"sm89\.so is for CUDA 13.*--sm 89.*no nvcc"):
        twostroke.load(path, engines=folder)
    set_driver(13000)
    replace_kernels(folder, b"for another system")
    with host(), pytest.raises(UnavailableError, match=r"cannot be loaded on this system.*no nvcc"):
        twostroke.load(path, engines=folder)
    with machine.plugged_in():
        twostroke.load(path, engines=folder).close()


def test_with_no_sm_a_family_that_nvcc_lacks_is_left_out_with_a_warning(ship, capsys, monkeypatch):
    def older_nvcc(sm, _, real=shipping.kernel_library):
        if sm == 120:
            raise UnavailableError("no nvcc fits.")
        return real(sm)

    monkeypatch.setattr(shipping, "kernel_library", older_nvcc)
    assert [each["sm"] for each in listed_kernels(ship())] == [80]
    assert "warning: a host with an sm_120 card will need nvcc" in capsys.readouterr().err
    with pytest.raises(UnavailableError, match="no nvcc fits"):
        ship(sm=120)
