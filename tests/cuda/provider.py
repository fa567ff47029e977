"""onnxruntime-gpu over a stub of CUDA. It cannot be installed beside onnxruntime, so it gets a folder and a process."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from subprocess import PIPE

from twostroke.plugins.compile import find_nvcc
from twostroke.user_cache import locked

ROOT = Path(__file__).parents[2]
STUB = Path(__file__).with_name("stub.cpp")


class Provider:
    """Calls the functions of `tests.cuda.inside` in a process where onnxruntime is the GPU's build."""

    def __init__(self, scratch):
        package = _installed()
        _build_stub(package / "onnxruntime/capi/libonnxruntime_providers_cuda.so", scratch)
        self._environment = os.environ | {
            "PYTHONPATH": f"{package}:{ROOT}",
            "LD_LIBRARY_PATH": str(scratch),
            "TWOSTROKE_CACHE": str(scratch / "cache"),
        }
        self._process = None

    def call(self, function, *arguments):
        if self._process is None:
            command = [sys.executable, "-m", "tests.cuda.inside"]
            self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=self._environment)
        print(json.dumps([function, *arguments], default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"the process died with status {self.close()}"
        answer = json.loads(line)
        assert "error" not in answer, answer["error"]
        return answer["result"]

    def close(self):
        process = self._process
        if process is None:
            return None
        self._process = None
        process.communicate()
        return process.returncode


def _installed():
    (version,) = re.findall(r"^onnxruntime-gpu==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    with locked(f"onnxruntime-gpu-{version}-{sys.implementation.cache_tag}") as folder:
        if not folder.exists():
            unfinished = folder.with_name(f".partial-{folder.name}")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
            subprocess.run([*pip, "--target", unfinished, f"onnxruntime-gpu=={version}"], check=True)
            unfinished.rename(folder)
    return folder


def _build_stub(provider, folder):
    """One library, under the name of each of NVIDIA's that the provider needs, with every function that it imports."""
    listing = subprocess.check_output(["readelf", "--wide", "--dynamic", "--dyn-syms", provider], text=True)
    functions = re.findall(r" UND (_*cu\w+)(?:@(\S+))?", listing)
    by_version = defaultdict(str)
    for name, version in functions:
        if version:
            by_version[version] += f"{name}; "
    (folder / "versions").write_text("".join(f"{version} {{ {names}}};\n" for version, names in by_version.items()))
    looked_up = {
        name.decode() for name in re.findall(rb"cudnn(?<=\0cudnn)[A-Z]\w+(?=\0)", provider.read_bytes())
    }  # by dlsym
    names = looked_up.union(name for name, _ in functions)
    fallbacks = [f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in names]
    (folder / "fallbacks.cpp").write_text("".join(fallbacks))

    run = partial(subprocess.run, cwd=folder, check=True)
    run([find_nvcc(), "-Xcompiler=-fPIC,-Wall,-Werror", "-c", STUB])  # nvcc knows where its headers are
    run(["g++", "-shared", "-fPIC", "-Wl,--version-script=versions", "stub.o", "fallbacks.cpp", "-o", "stub.so"])
    for library in *re.findall(r"Shared library: \[(libcu.+)\]", listing), "libcudnn.so.9":
        (folder / library).symlink_to("stub.so")
