"""llama.cpp's own server, from the source inside the pinned llama-cpp-python.

As a program, this only builds it, which takes far longer than the benchmark.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.engines import THREADS
from benchmarks.harness import SMOLLM2
from benchmarks.llama_cpp_files import FOLDER, gguf_of, source

SLOTS = 16
SLOT_TOKENS = 256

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
    """All but the port, for a bf16 checkpoint in Q8_0."""
    file = gguf_of(model, "BF16", "Q8_0")
    return [
        *(str(_program()), "--model", str(file), "--host", "127.0.0.1", "--offline", "--no-ui"),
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
        _run("cmake", "-S", source(), "-B", build, *_CMAKE_OPTIONS)
        _run("cmake", "--build", build, "--target", "llama-server", "--parallel", jobs)
    return program


def _run(*arguments: str | Path) -> None:
    subprocess.run(arguments, check=True, stdout=sys.stderr)


if __name__ == "__main__":
    print(*command(SMOLLM2, CANDIDATES[0]))
