import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import twostroke
from tests.families import FAMILIES, family, tiny_tokenizer
from tests.kernels.host import host_library
from tests.shortcuts import list_translations_once
from twostroke.cli import main
from twostroke.export import export_model
from twostroke.plugins.cpp_shell import build_cpp_shell

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ.setdefault("TWOSTROKE_THREADS", "1")  # each worker has one core
list_translations_once()
gc.set_threshold(100_000)  # tracing makes millions of short-lived objects


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # every export collects garbage, and would go through all that has been imported


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """The path of a family's or a hub model's bundle, exported once for all workers. Tests must not change it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    root = Path(os.environ.get("TWOSTROKE_TEST_BUNDLES", root))  # keeps them between runs, while export is unchanged

    def get(name="llama", target="cpu", dtype="fp32"):
        out = root / f"{name.replace('/', '-')}-{target}-{dtype}"
        with FileLock(f"{out}.lock"):
            if not out.exists():
                source = family(name) if name in FAMILIES else name
                tokenizer = tiny_tokenizer() if name == "llama" else None
                export_model(source, out, target, dtype=dtype, tokenizer=tokenizer, progress=False)
        return out

    return get


@pytest.fixture
def bundle(exported, tmp_path):
    """A copy of the tiny llama's bundle, free to be damaged."""
    return shutil.copytree(exported(), tmp_path / "bundle")


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    from tests.gpu.machine import Machine

    with pytest.MonkeyPatch.context() as patch:
        yield Machine(patch, tmp_path_factory.mktemp("user-cache"))
        gc.collect()  # models close while the stand-ins are still there


@pytest.fixture(scope="session")
def tensorrt_root():
    if not os.environ.get("TENSORRT_ROOT"):
        pytest.skip("the C++ plugins and backend need NVIDIA's headers: set TENSORRT_ROOT")
    return Path(os.environ["TENSORRT_ROOT"])


@pytest.fixture(scope="session")
def cpp_plugins(tensorrt_root, tmp_path_factory):
    """The library that registers the C++ plugins, over the host build of the kernels."""
    return build_cpp_shell(host_library(), tensorrt_root, tmp_path_factory.mktemp("plugins"))


@pytest.fixture
def gpu(machine):
    """For this test, the machine has a GPU."""
    with machine.plugged_in():
        yield machine
    machine.driver.reset()


@pytest.fixture(scope="session", params=["dense", "paged", pytest.param("tensorrt", marks=pytest.mark.full)])
def load(request, exported):
    """Loads a tiny family: on the CPU in each cache layout, and on TensorRT."""

    def get(name="llama", **options):
        path = exported(name, "cpu" if request.param == "dense" else "tensorrt")
        if request.param != "tensorrt":
            return twostroke.load(path, "onnxruntime", threads=1, **options)
        with request.getfixturevalue("machine").plugged_in():
            return twostroke.load(path, **options)

    return get


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(each) for each in arguments])
        return status, *capsys.readouterr()

    return run
