"""The Makefile's GPU targets, in a folder with stand-ins for what they run."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TELL = """
import importlib.util, json, sys
places = {name: getattr(importlib.util.find_spec(name), "origin", None) for name in ("carried", "onnxruntime")}
print(json.dumps([sys.argv[1:], places]))
"""


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "a clone"
    (folder / "benchmarks").mkdir(parents=True)
    (folder / "benchmarks/__init__.py").touch()
    (folder / "benchmarks/gpu.py").write_text(TELL)
    shutil.copy(ROOT / "Makefile", folder)
    return folder


@pytest.fixture
def gpu_wheels(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_wheels")


def make(folder, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTHONPATH"))}
    command = ["make", "--silent", f"PYTHON={sys.executable}", *arguments]
    return subprocess.run(command, cwd=folder, env=environment | variables, capture_output=True, text=True)


def carry(clone, name, tag="py3-none-any"):
    (clone / "build/wheels").mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(clone / f"build/wheels/{name}-1-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


def test_gpu_check_puts_the_wheels_first_and_takes_the_reports_path_as_text(clone):
    for name in "carried", "onnxruntime":
        carry(clone, name)
    report = "-my $(shell touch made) `touch made` 'report\".md"
    arguments, places = json.loads(make(clone, "gpu-check", f"REPORT={report}").stdout)
    assert arguments == [f"--report={report}"]
    assert places == {name: f"{clone}/build/site/{name}/__init__.py" for name in places}
    assert not (clone / "made").exists()


def test_gpu_check_keeps_the_machines_onnxruntime_gpu(clone, tmp_path):
    carry(clone, "onnxruntime")
    listed = tmp_path / "site/onnxruntime_gpu-1.dist-info"
    listed.mkdir(parents=True)
    (listed / "METADATA").write_text("Metadata-Version: 2.1\nName: onnxruntime-gpu\nVersion: 1\n")
    _, places = json.loads(make(clone, "gpu-check", PYTHONPATH=str(listed.parent)).stdout)
    assert places["onnxruntime"] == importlib.import_module("onnxruntime").__file__


def test_gpu_check_goes_on_without_wheels_for_another_python(clone):
    carry(clone, "carried", "cp27-none-any")
    run = make(clone, "gpu-check")
    arguments, places = json.loads(run.stdout)
    assert (arguments, places["carried"]) == ([], None)
    assert "going on without build/wheels" in run.stderr


@pytest.mark.parametrize(
    ("cuda", "steps"),
    [
        (None, [".[nvcc] tensorrt-rtx"]),
        (13, ["scripts/install_pycuda.py", ".[gpu]", ".[nvcc] tensorrt"]),
        (12, ["scripts/install_pycuda.py", ".[gpu]", "tensorrt-cu12"]),
    ],
)
def test_make_export_installs_what_fits_the_driver(clone, cuda, steps):
    programs = clone / ".venv/bin"
    programs.mkdir(parents=True)
    scripts = {
        "pip": 'echo "$*" | sed "s/.*constraints.txt //; s/--editable //"',
        "python": f'if [ "$1" = -c ]; then echo {cuda}; else echo "$1"; fi',
        "nvidia-smi": "true" if cuda else "false",
    }
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    run = make(clone, "--old-file=.venv/has-export", ".venv/tensorrt", PATH=f"{programs}:{os.environ['PATH']}")
    assert run.stdout.splitlines() == steps, run.stderr


def test_wheels_over_the_limit_leave_the_last_ones_in_place(gpu_wheels, tmp_path):
    out = tmp_path / "wheels"
    for name in "old.whl", "new.whl":
        (tmp_path / name).touch()
        gpu_wheels.publish([tmp_path / name], out)
    os.truncate(tmp_path / "old.whl", 40_000_001)
    with pytest.raises(SystemExit, match=r"over the limit of 40 MB.*old\.whl"):
        gpu_wheels.publish([tmp_path / "new.whl", tmp_path / "old.whl"], out)
    assert [wheel.name for wheel in out.iterdir()] == ["new.whl"]


@pytest.mark.parametrize(("version", "words"), [("3.99", "no python3.99"), ("3.12; ls", "such as 3.12")])
def test_a_python_that_is_not_here_is_refused(gpu_wheels, version, words):
    with pytest.raises(SystemExit, match=words):
        gpu_wheels.find_python(version)


@pytest.mark.full
def test_the_wheels_fit_and_their_pycuda_calls_the_driver(clone, tmp_path):
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    shutil.copy(ROOT / "constraints.txt", clone)
    run = make(clone, "gpu-wheels")
    assert run.returncode == 0, run.stderr[-4000:]
    with zipfile.ZipFile(next(clone.glob("build/wheels/pycuda-*.whl"))) as wheel:
        extension = next(name for name in wheel.namelist() if "/_driver." in name)
        needs = subprocess.check_output(["nm", "-Du", "-j", wheel.extract(extension, tmp_path)], text=True).split()
    functions = [name for name in needs if name.startswith("cu") and name != "cuDriverGetVersion"]
    assert "cuCtxCreate_v2" in functions  # and not a later form, which a CUDA 12 driver may lack
    source = "".join(f"int {name}() {{ return 0; }}\n" for name in functions)
    source += "int cuDriverGetVersion(int *version) { *version = 12010; return 0; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    (clone / "benchmarks/gpu.py").write_text("import pycuda.driver as cuda; print(cuda.get_driver_version())")
    run = make(clone, "gpu-check", LD_LIBRARY_PATH=str(tmp_path))
    assert run.stdout == "12010\n", run.stderr
