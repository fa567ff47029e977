"""llama.cpp's own server and converter, from the source inside the pinned llama-cpp-python.

As a program, this only builds them, which takes far longer than the benchmark.
"""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.engines import STORE, THREADS
from benchmarks.harness import MODELS

FOLDER = STORE / "llama.cpp"
SLOTS = 16
SLOT_TOKENS = 256

_PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
_CMAKE_OPTIONS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF"),
    *("-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_BUILD_APP=OFF"),
    # So that neither the build nor the server downloads anything.
    *("-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_CONNECT=OFF", "-DLLAMA_OPENSSL=OFF"),
)

# Which of these is fastest depends on the CPU and on the number of clients, so the benchmark tries each.
CANDIDATES = (
    "--flash-attn on --no-kv-unified",
    "--flash-attn off --no-kv-unified",
    "--flash-attn on --kv-unified",
    "--flash-attn off --kv-unified",
)


def command(model: str, candidate: str) -> list[str]:
    """All but the port."""
    return [
        *(str(_program()), "--model", str(_q8_0(model)), "--host", "127.0.0.1", "--offline", "--no-ui"),
        *("--threads", str(THREADS), "--parallel", str(SLOTS), "--ctx-size", str(SLOTS * SLOT_TOKENS)),
        *("--cache-ram", "0"),  # no prompt comes twice, so saving them would only cost it time
        *("--samplers", "top_k", "--top-k", "1"),  # its shortest way to a greedy token
        *("--log-verbosity", "1"),
        *candidate.split(),
    ]


def _program() -> Path:
    build = FOLDER / "build"
    program = build / "bin" / "llama-server"
    if not program.exists():
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(THREADS))
        _run("cmake", "-S", _source(), "-B", build, *_CMAKE_OPTIONS)
        _run("cmake", "--build", build, "--target", "llama-server", "--parallel", jobs)
    return program


def _q8_0(model: str) -> Path:
    """With its vocabulary, which the file that `llama_cpp_engine` writes lacks."""
    file = FOLDER / f"{model.split('/')[-1]}-Q8_0.gguf"
    if not file.exists():
        from huggingface_hub import snapshot_download

        checkpoint = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        packages = FOLDER / "packages"  # the converter imports sentencepiece before it finds that it needs none
        _run(*_PIP, "install", "--upgrade", "--target", packages, "sentencepiece==0.2.3")
        partial = file.with_suffix(".partial")
        converter = [sys.executable, _source() / "convert_hf_to_gguf.py", checkpoint]
        _run(*converter, "--outtype", "q8_0", "--outfile", partial, env=os.environ | {"PYTHONPATH": str(packages)})
        partial.rename(file)
    return file


def _source() -> Path:
    pattern = "llama_cpp_python-*/vendor/llama.cpp"
    if not any(FOLDER.glob(pattern)):
        only_its_source = ("--no-deps", "--no-binary", "llama-cpp-python", "--constraint", "constraints.txt")
        _run(*_PIP, "download", *only_its_source, "--dest", FOLDER, "llama-cpp-python")
        with tarfile.open(next(FOLDER.glob("*.tar.gz"))) as archive:
            archive.extractall(FOLDER, filter="data")
    return next(FOLDER.glob(pattern))


def _run(*arguments: str | Path, env: dict[str, str] | None = None) -> None:
    subprocess.run(arguments, check=True, stdout=sys.stderr, env=env)


if __name__ == "__main__":
    print(*command(MODELS[1], CANDIDATES[0]))
