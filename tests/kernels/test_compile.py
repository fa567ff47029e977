import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from functools import cache

import pytest

from twostroke.errors import TwostrokeError
from twostroke.plugins import compile as compiler
from twostroke.plugins.binding import Kernels

INSTANCES = 3 * 6  # types and head sizes


@pytest.fixture(params=[90, *(pytest.param(sm, marks=pytest.mark.full) for sm in (80, 86, 89, 120))])
def library(request):
    if compiler.find_nvcc() is None:
        pytest.skip("there is no nvcc")
    return compiler.kernel_library(request.param)


@cache
def dump(library, *options):
    """What cuobjdump says of each kernel."""
    files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    program = next(file.locate() for file in files if file.name == "cuobjdump")
    environment = os.environ | {"NVDISASM_PATH": str(program.parent)}
    text = subprocess.check_output([program, *options, library], env=environment, text=True)
    parts = re.split(r"Function\W+(\w+)", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_no_kernel_spills_registers(library):
    usage = dump(library, "--dump-resource-usage")
    assert (
        sum("prefill_kernel" in name for name in usage) == sum("decode_kernel" in name for name in usage) == INSTANCES
    )
    assert not {name: text for name, text in usage.items() if not re.search(r"STACK:0 .*LOCAL:0 ", text)}


@pytest.mark.full
def test_16_bit_attention_is_on_the_tensor_cores_and_fp32_is_not(library):
    code = {name: text for name, text in dump(library, "--dump-sass").items() if re.search("(prefill|decode)_k", name)}
    assert len(code) == 2 * INSTANCES
    for name, text in code.items():
        expected = {"HMMA.16816.F32"} if "Fp16" in name else {"HMMA.16816.F32.BF16"} if "Bf16" in name else set()
        assert set(re.findall(r"\b\w*MMA\.[\w.]+", text)) - {"HFMA2.MMA"} == expected, name
        assert ("LDSM" in text) == bool(expected), name
        assert re.search(r"LDGSTS\S*\.128", text), name


def test_the_library_loads_without_a_driver_and_exports_only_its_interface(library, host):
    kernels = Kernels(library)
    assert kernels.attention_workspace(4, 12, 64) == host.kernels.attention_workspace(4, 12, 64) > 0
    assert kernels.sample_workspace(4, 50_257) == host.kernels.sample_workspace(4, 50_257) > 0
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "--format=just-symbols", library], text=True)
    declared = re.findall(r"TWOSTROKE_API .*?(twostroke_\w+)\(", (compiler.KERNELS / "twostroke.h").read_text())
    assert sorted(symbols.split()) == sorted(declared)
    assert "libcuda" not in subprocess.check_output(["readelf", "--dynamic", library], text=True)


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with no nvcc, an empty cache and its own copy of the sources. Returns a way to install a mock nvcc."""
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr("twostroke.plugins.nvcc.TOOLKIT", tmp_path / "toolkit")
    monkeypatch.setattr(compiler, "KERNELS", shutil.copytree(compiler.KERNELS, tmp_path / "kernels"))

    def install(place, script='while [ "$1" != -o ]; do shift; done; echo library > "$2"', cuda="13.0", sms="80 89 90"):
        nvcc = tmp_path / place / "bin/nvcc"
        nvcc.parent.mkdir(parents=True, exist_ok=True)
        facts = f'case "$1" in --version) echo release {cuda}, V; exit;; --list*) printf "sm_%s " {sms}; exit;; esac'
        nvcc.write_text(f"#!/bin/sh\n{facts}\n{script}\n")
        nvcc.chmod(0o755)
        return nvcc

    return install


def test_nvcc_is_found_in_order_of_preference(bare):
    assert compiler.find_nvcc() is None
    for place in "site/nvidia/cu13", "toolkit", "path", "home":
        assert bare(place) == compiler.find_nvcc()


def test_a_compiled_library_needs_no_nvcc_and_is_never_stale(bare):
    nvcc, said = bare("home"), []
    library = compiler.kernel_library(90, said.append)
    nvcc.unlink()
    assert compiler.kernel_library(90, said.append) == library
    assert len(said) == 1
    with pytest.raises(TwostrokeError, match=r"no nvcc.*pip install"):
        compiler.kernel_library(89)
    for name in "twostroke.h", "ptx.cuh", "decode.cu":
        source = compiler.KERNELS / name
        text = source.read_text()
        source.write_text(text + "\n")
        with pytest.raises(TwostrokeError, match="no nvcc"):
            compiler.kernel_library(90)
        source.write_text(text)


def test_a_failed_compile_is_quoted_and_not_cached(bare):
    bare("home", 'while [ "$1" != -o ]; do shift; done; echo half > "$2"; echo Unsupported gpu >&2; exit 1')
    with pytest.raises(TwostrokeError, match="Unsupported gpu"):
        compiler.kernel_library(90)
    bare("home")
    assert compiler.kernel_library(90).read_text() == "library\n"


def test_an_old_gpu_is_refused():
    with pytest.raises(TwostrokeError, match="sm_80"):
        compiler.kernel_library(75)
