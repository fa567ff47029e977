"""Compiles the kernels for one GPU architecture, once for each user and CUDA release."""

import platform
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from twostroke import user_cache
from twostroke.cuda_driver import driver_runs
from twostroke.errors import TwostrokeError, UnavailableError
from twostroke.plugins.nvcc import Nvcc, choose_nvcc
from twostroke.user_cache import cached_file, fingerprint, read_entry, sha256_of

KERNELS = Path(__file__).parent / "kernels"
OLDEST_SM = 80  # the first with cp.async and bf16
FLAGS = (
    *("-std=c++17", "-O3", "--shared", "--cudart=static"),
    # The process may hold another CUDA runtime, such as torch's. Neither must see the other's symbols.
    *("-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing", "-Xlinker=--exclude-libs=ALL"),
)


def find_nvcc() -> Path | None:
    """For a caller that does without. `choose_nvcc` says why there is none."""
    try:
        return choose_nvcc().path
    except UnavailableError:
        return None


def source_fingerprint() -> str:
    sources = sorted(path for path in KERNELS.iterdir() if path.suffix in (".cu", ".cuh", ".h"))
    return fingerprint(*((path.name, sha256_of(path)) for path in sources))


def kernel_library(sm: int, progress: Callable[[str], None] = lambda message: None, again: bool = False) -> Path:
    """The shared library for compute capability `sm`, such as 90. Only a call that must compile it needs nvcc."""
    if sm < OLDEST_SM:
        raise TwostrokeError(
            f"the kernels need sm_{OLDEST_SM} (Ampere) or newer, not sm_{sm}. Export with --target cuda for this GPU."
        )
    try:
        nvcc = choose_nvcc(sm)
        return cached_file(library_name(sm, nvcc.cuda), lambda out: _compile(nvcc, sm, out, progress), again)
    except TwostrokeError as error:  # an nvcc that fails, or a read-only cache, is no worse than no nvcc
        library = None if again else cached_library(sm)
        if library is None:
            raise type(error)(f"the kernels for sm_{sm} must be compiled, and {error}") from error
        return library


def library_name(sm: int, cuda: str) -> str:
    """In the cache. The library holds the runtime of the CUDA release that compiled it."""
    return f"kernels-sm{sm}-cuda{cuda}-{fingerprint(source_fingerprint(), FLAGS, platform.machine())}.so"


def cuda_of(library: Path) -> tuple[int, int]:
    """The CUDA release in a cached library's name."""
    ((major, minor),) = re.findall(r"-cuda(\d+)\.(\d+)-", library.name)
    return int(major), int(minor)


def cached_library(sm: int) -> Path | None:
    """Of the sound ones that this driver can run, the one from the newest toolkit."""
    libraries = user_cache.cache_root().glob(library_name(sm, "*"))
    for library in sorted(libraries, key=cuda_of, reverse=True):
        if driver_runs(cuda_of(library)[0]) and read_entry(library.name) is not None:
            return library
    return None


def run_nvcc(nvcc: Nvcc, out: Path, *arguments: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    """Builds a shared library."""
    command = [str(nvcc.path), *FLAGS, "-o", str(out)]
    libraries = nvcc.path.resolve().parent.parent / "lib"  # the wheels' runtime. Their nvcc looks only in lib64.
    if (libraries / "libcudart_static.a").exists():
        command.append(f"-L{libraries}")
    return subprocess.run([*command, *arguments], cwd=cwd, capture_output=True, text=True, errors="replace")


def _compile(nvcc: Nvcc, sm: int, out: Path, progress: Callable[[str], None]) -> None:
    progress(f"compiling the kernels for sm_{sm} with {nvcc.path} (CUDA {nvcc.cuda}); this takes a minute or so, once")
    sources = sorted(path.name for path in KERNELS.glob("*.cu"))
    run = run_nvcc(nvcc, out, f"-gencode=arch=compute_{sm},code=sm_{sm}", "-I.", *sources, cwd=KERNELS)
    if run.returncode:
        said = "\n".join((run.stdout + run.stderr).strip().splitlines()[-10:])
        raise UnavailableError(
            f"{nvcc.path} failed:\n{said}\n"
            "It needs a g++ that it supports on the PATH. To use another nvcc, set CUDA_HOME."
        )
