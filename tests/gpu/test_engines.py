"""Real engines, built by TensorRT-RTX without a GPU."""

import hashlib
import os
import shutil

import pytest

import twostroke
from tests.families import FAMILIES
from tests.helpers import GPT2, assert_close, python, reseal, stored_weight, tokens, torch_logits
from tests.tiny import tiny_model
from twostroke.bundle.manifest import Bundle
from twostroke.export import export_model
from twostroke.runtime.backends.gpu import Gpu
from twostroke.runtime.backends.tensorrt import library, store
from twostroke.runtime.batch import Limits

QUICK = [("qwen3_moe", "bf16")]  # test_hybrids.py and test_products.py build others
REST = [(name, dtype) for name in FAMILIES for dtype in ("fp32", "fp16", "bf16") if (name, dtype) not in QUICK]
REST = [(name, dtype) for name, dtype in REST if dtype == "fp32" or not name.startswith("llama-")]
REST += [(GPT2, "fp16")]


def builds_in(machine, folder):
    files = sorted(folder.glob("*.engine"))
    return {file.name: machine.builds[hashlib.sha256(file.read_bytes()).hexdigest()] for file in files}


@pytest.fixture
def no_gpu(machine):
    with machine.own_cache():
        yield machine


@pytest.mark.parametrize(("name", "dtype"), QUICK + [pytest.param(*each, marks=pytest.mark.full) for each in REST])
def test_each_token_mixer_and_bank_of_experts_is_one_plugin_layer(no_gpu, exported, name, dtype):
    path = exported(name, "tensorrt", dtype)
    builds = builds_in(no_gpu, twostroke.build(path))
    assert list(builds) == ["decode.engine", "prefill.engine"]
    manifest = Bundle.open(path).manifest
    banks = {"mixtral": 2, "qwen3_moe": 2, "jamba": 1}.get(name, 0)
    for build in builds.values():
        assert build.plugin_layers == len(manifest.layers) + len(manifest.state_of_kind("slot")) + banks
        assert not build.tf32
        assert not build.allocates_as_it_runs


def test_options_shape_the_engines_and_unchecked_ones_say_so(no_gpu, exported, cli, tmp_path):
    flags = ["--engines", "shared", "--attention", "native", "--max-batch", 3, "--max-length", 50]
    status, _, err = cli("build", exported("llama", "tensorrt"), "-o", tmp_path, *flags)
    assert (status, "UNCHECKED" in err) == (0, True)
    (build,) = builds_in(no_gpu, tmp_path).values()
    assert build.plugin_layers == 0
    assert [profile["input_ids"][2] for profile in build.profiles] == [(515,), (3,)]
    assert build.profiles[1]["page_table"][2] == (3, 4)


def test_a_folder_with_other_files_is_not_replaced(no_gpu, exported, tmp_path):
    (tmp_path / "mine.engine").write_text("mine")
    with pytest.raises(twostroke.TwostrokeError, match="never replaced"):
        twostroke.build(exported("llama", "tensorrt"), tmp_path)
    assert (tmp_path / "mine.engine").read_text() == "mine"


def test_a_parser_that_expands_the_definition_is_caught(no_gpu, exported, tmp_path):
    bundle = shutil.copytree(exported("llama", "tensorrt"), tmp_path / "bundle")
    graph = (bundle / "prefill.onnx").read_bytes()
    (bundle / "prefill.onnx").write_bytes(graph.replace(b"TwostrokeAttention", b"UnregisteredPlugin"))
    reseal(bundle)
    with pytest.raises(twostroke.TwostrokeError, match="made 0 plugin layers"):
        twostroke.build(bundle)


def test_whatever_an_engine_depends_on_changes_its_key(no_gpu, exported, tmp_path, monkeypatch):
    path, gpu, limits = (
        shutil.copytree(exported("llama", "tensorrt"), tmp_path / "b"),
        Gpu(0, "A", 90, 2**34),
        Limits(8, 99),
    )

    def spec(gpu=gpu, limits=limits, **options):
        return store.choose_spec(Bundle.open(path), gpu, limits, **options)

    specs = [spec(), spec(Gpu(0, "B", 90, 2**34)), spec(Gpu(0, "A", 80, 2**34)), spec(None)]
    specs += [spec(limits=Limits(4, 99)), spec(limits=Limits(8, 98)), spec(layout="shared"), spec(attention="native")]
    assert spec() == specs[0]
    stored_weight(path, "down_proj")[0, 0] += 1
    with pytest.raises(twostroke.BundleError, match="changed since the export"):
        twostroke.build(path)
    reseal(path)
    specs.append(spec())
    monkeypatch.setattr(store, "source_fingerprint", lambda: "other kernels")
    specs.append(spec())
    monkeypatch.setattr(library.load_tensorrt(), "version", "other")
    specs.append(spec())
    assert len(set(specs)) == len(specs)


def test_engines_are_shared_once_two_copies_would_take_over_half_the_card(no_gpu, exported):
    bundle = Bundle.open(exported("llama", "tensorrt"))
    enough = 4 * bundle.manifest.files["weights.bin"]
    layouts = [store.choose_spec(bundle, Gpu(0, "A", 90, size), Limits(1, 9)).layout for size in (enough, enough - 1)]
    assert layouts == ["split", "shared"]


@pytest.mark.full
def test_heads_of_a_size_that_the_kernels_lack_are_filled_with_zeros(gpu, tmp_path):
    source = tiny_model("deepseek_v2", qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    model = twostroke.load(export_model(source, tmp_path / "bundle", "tensorrt", dtype="fp32", progress=False))
    assert {layer.head_size for layer in model.bundle.manifest.layers} == {256}
    assert_close(model.forward(tokens(40)), torch_logits(source, tokens(40)))


def test_what_a_gpu_target_cannot_run_is_refused_at_export(tmp_path):
    with pytest.raises(twostroke.UnsupportedModelError, match="head size is 264"):
        export_model(tiny_model("llama", head_dim=264), tmp_path / "bundle", "tensorrt")
    with pytest.raises(twostroke.TwostrokeError, match="no fp32"):
        export_model("never/loaded", tmp_path / "bundle", "cuda", dtype="fp32")


def assert_builds_with_cpp_plugins(library_file, bundle, tmp_path):
    """In a process where that library registers them, with the fields of their Python twins."""
    code = """
import ctypes, tensorrt_rtx as trt, twostroke
from twostroke.plugins import python_shell
from twostroke.runtime.backends.tensorrt import library
ctypes.CDLL(sys.argv[1])
library.TensorRT.use_kernels = lambda *_: None
twostroke.build(sys.argv[2])
assert not python_shell._creators
fields = lambda creator: [(each.name, each.type) for each in creator.field_names]
for kind in python_shell.OPERATIONS:
    creator = trt.get_plugin_registry().get_creator(kind.name, python_shell.VERSION, python_shell.NAMESPACE)
    assert fields(creator) == fields(python_shell._creator(trt, None, kind))"""
    environment = os.environ | {"TWOSTROKE_CACHE": str(tmp_path / "cache"), "TWOSTROKE_TENSORRT": "tensorrt_rtx"}
    run = python(code, library_file, bundle, env=environment)
    assert run.returncode == 0, run.stderr
    assert len(list(tmp_path.glob("cache/engines-*/*.engine"))) == 2


def test_the_cpp_plugins_register_themselves_and_build_engines(cpp_plugins, exported, tmp_path):
    assert_builds_with_cpp_plugins(cpp_plugins, exported("mixtral", "tensorrt"), tmp_path)
