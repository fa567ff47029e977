"""Each way in which a machine's driver and packages can disagree is named, with its remedy, before any work."""

import ctypes
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import onnxruntime as ort
import pytest
import tensorrt_rtx as trt

import twostroke
from tests.helpers import python
from tests.kernels.test_compile import bare  # noqa: F401
from twostroke import cuda_driver, doctor
from twostroke.errors import UnavailableError
from twostroke.plugins import compile as compiler
from twostroke.plugins.nvcc import choose_nvcc
from twostroke.runtime.backends.gpu import find_gpu
from twostroke.runtime.backends.onnxruntime.install import check_cuda_provider
from twostroke.runtime.backends.tensorrt import library

COMPILE = 'while [ "$1" != -o ]; do shift; done; echo "$0" > "$2"'  # a library that names its compiler


@pytest.fixture(scope="session")
def stub_driver(tmp_path_factory):
    file = tmp_path_factory.mktemp("driver") / "driver.so"
    source = "int version; int cuDriverGetVersion(int *out) { *out = version; return version ? 0 : 34; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", file], input=source, text=True, check=True)
    return str(file)


@pytest.fixture
def set_driver(stub_driver, monkeypatch):
    """Takes the CUDA version as the driver gives it: 12080 is 12.8."""
    monkeypatch.setattr(cuda_driver, "LIBRARY", stub_driver)
    version = ctypes.c_int.in_dll(ctypes.CDLL(stub_driver), "version")
    version.value = 0
    return lambda number: setattr(version, "value", number)


@pytest.fixture
def install_nvcc(bare, set_driver):  # noqa: F811
    return lambda place, cuda, sms="80 90": bare(place, COMPILE, cuda, sms)


@pytest.fixture
def diagnose(monkeypatch):
    """What doctor says under one heading."""
    monkeypatch.setitem(doctor._NEEDS, "kernels", [])  # the CPU kernels' tests take seconds
    return lambda task: re.search(rf"^  {task} +(\w+\n(?: {{6}}.*\n)*)", doctor.diagnosis(), re.MULTILINE)[1]


def compiled_by(sm=90):
    return compiler.kernel_library(sm).read_text().strip()


def test_the_drivers_cuda_is_read_from_it(set_driver, monkeypatch):
    assert cuda_driver.driver_cuda() is None  # as the toolkit's stub answers
    set_driver(12080)
    assert [cuda_driver.driver_runs(cuda) for cuda in (11, 12, 13)] == [True, True, False]
    monkeypatch.setattr(cuda_driver, "LIBRARY", "libabsent.so")
    assert cuda_driver.driver_runs(13)


def test_the_newest_nvcc_that_fits_is_chosen_unless_cuda_home_has_one(install_nvcc, set_driver):
    on_path = install_nvcc("path", "12.4")
    wheel = install_nvcc("site/nvidia/cu13", "13.0", "80 90 120")
    assert choose_nvcc(90).path == wheel
    set_driver(12080)
    assert choose_nvcc(90).path == on_path
    set_driver(13000)
    at_home = install_nvcc("home", "12.1")
    assert [choose_nvcc(sm).path for sm in (90, 120)] == [at_home, wheel]


def test_each_nvcc_that_does_not_fit_is_named_with_the_reason(install_nvcc, set_driver):
    install_nvcc("path", "11.5")
    install_nvcc("toolkit", "12.4")
    install_nvcc("site/nvidia/cu13", "13.0", "120")
    set_driver(12080)
    reasons = r"11\.5, which is too old.*does not know sm_120.*is for CUDA 13.*last CUDA 12 toolkit"
    for attempt in compiler.kernel_library, library.describe_compiler:
        with pytest.raises(UnavailableError, match=reasons):
            attempt(120)


def test_the_cache_follows_the_toolkit_and_never_gives_what_the_driver_cannot_run(install_nvcc, set_driver):
    older = install_nvcc("path", "12.4")
    assert compiled_by() == str(older)
    newer = install_nvcc("toolkit", "13.0")
    assert compiled_by() == str(newer)
    older.unlink()
    newer.unlink()
    assert compiled_by() == str(newer)
    set_driver(12080)
    assert compiled_by() == str(older)
    assert library.describe_compiler(90) == str(compiler.kernel_library(90))
    compiler.kernel_library(90).write_text("damaged")
    with pytest.raises(UnavailableError, match="no nvcc"):
        compiler.kernel_library(90)


def test_an_nvcc_that_fails_leaves_the_cached_kernels_in_use(bare, install_nvcc):  # noqa: F811
    older = install_nvcc("path", "12.4")
    compiler.kernel_library(90)
    bare("toolkit", "exit 1")
    assert compiled_by() == str(older)


def assert_refused_everywhere(bundle, diagnose, words):
    for task in "build engines", "run a tensorrt bundle":
        assert re.match(rf"no\n.*{words}", diagnose(task))
    assert doctor.best_target() == "cuda"
    for attempt in twostroke.build, twostroke.load:
        with pytest.raises(UnavailableError, match=words):
            attempt(bundle)


def test_a_tensorrt_for_a_newer_cuda_than_the_drivers_is_refused(gpu, exported, diagnose, set_driver, monkeypatch):
    monkeypatch.setattr(library, "describe_compiler", lambda _: "nvcc")
    set_driver(13000)
    assert doctor.best_target() == "tensorrt"
    set_driver(12080)
    words = "is for CUDA 13.*only CUDA 12.*580.*pip uninstall tensorrt_rtx .*cu13_libs; pip install tensorrt-rtx-cu12"
    assert_refused_everywhere(exported("llama", "tensorrt"), diagnose, words)


@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (8, 7)])
def test_a_card_that_rtx_does_not_list_is_refused(gpu, exported, diagnose, capability):
    gpu.driver.capability = capability
    words = r"does not support Stand-in \(sm_{}{}\).*pip install tensorrt,".format(*capability)
    assert_refused_everywhere(exported("llama", "tensorrt"), diagnose, words)


def test_a_builder_that_cannot_start_gives_tensorrts_reason(gpu, exported, diagnose, monkeypatch):
    def fail(logger):
        logger.log(trt.ILogger.ERROR, "CUDA initialization failure with error: 35.")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(trt, "Builder", fail)
    monkeypatch.setattr(library.load_tensorrt(), "cuda", None)  # as when it is not from a wheel
    assert re.match(r"no\n.*error: 35\. Check nvidia-smi", diagnose("build engines"))
    with pytest.raises(UnavailableError, match="error: 35"):
        twostroke.build(exported("llama", "tensorrt"), max_length=11)


def test_onnxruntime_gpu_needs_its_driver_and_its_libraries(gpu, exported, diagnose, set_driver, monkeypatch):
    monkeypatch.setattr(ort, "cuda_version", "99.0")
    set_driver(12080)
    assert re.match(r"no\n.*onnxruntime-gpu is for CUDA 99.*Update the driver", diagnose("run a cuda bundle"))
    with pytest.raises(UnavailableError, match="is for CUDA 99"):
        twostroke.load(exported("llama", "cuda", "fp16"))
    set_driver(99000)
    assert re.match(r"no\n.*cannot load libcudart.so.99.*\[cuda,cudnn\]", diagnose("run a cuda bundle"))


def list_onnxruntime_gpu(site):
    folder = site / "onnxruntime_gpu-1.32.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.32.0\n")


def test_the_advice_for_onnxruntime_gpu_follows_what_is_installed(tmp_path, monkeypatch, set_driver):
    with pytest.raises(UnavailableError, match="Leave it installed"):
        check_cuda_provider()
    set_driver(12080)
    with pytest.raises(UnavailableError, match="Update the driver to 580"):
        check_cuda_provider()
    list_onnxruntime_gpu(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match=r"installed over.*--force-reinstall --no-deps .onnxruntime-gpu"):
        check_cuda_provider()


def test_a_gutted_onnxruntime_is_named(exported, tmp_path):
    list_onnxruntime_gpu(tmp_path)
    (tmp_path / "onnxruntime.py").touch()
    code = "sys.path.insert(0, sys.argv[1]); from twostroke.cli import main\n"
    code += "main(['doctor']); main(['generate', sys.argv[2], 'the fox']); main(['parity', sys.argv[2]])\n"
    code += "main(['export', 'never/loaded'])"
    run = python(code, tmp_path, exported(), env=os.environ | {"TWOSTROKE_TENSORRT": "tensorrt"})
    words = "onnxruntime's files are gone.*--force-reinstall --no-deps .onnxruntime-gpu"
    assert re.search(rf"run a cpu bundle +no\n +{words}", run.stdout), run.stderr
    assert re.fullmatch(rf"(error: {words}.*\n){{3}}", run.stderr)


def test_a_pycuda_for_a_newer_driver_is_named(monkeypatch):
    def find_spec(name, *_):
        if name == "pycuda":
            raise ImportError("_driver.so: undefined symbol: cuCtxCreate_v4")

    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    with pytest.raises(UnavailableError, match=r"newer CUDA.*install_pycuda"):
        find_gpu()
