"""Compiles the kernels for one GPU architecture, once for each user."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from twostroke.errors import TwostrokeError
from twostroke.user_cache import cached_file, fingerprint, sha256_of

KERNELS = Path(__file__).parent / "kernels"
OLDEST_SM = 80  # the first with cp.async and bf16
FLAGS = (
    *("-std=c++17", "-O3", "--shared", "--cudart=static"),
    # The process may hold another CUDA runtime, such as torch's. Neither must see the other's symbols.
    *("-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing", "-Xlinker=--exclude-libs=ALL"),
)
INSTALL = 'Install the CUDA toolkit and set CUDA_HOME, or in a clone: pip install ".[nvcc]".'
TOOLKIT = Path("/usr/local/cuda")


def find_nvcc() -> Path | None:
    home = os.environ.get("CUDA_HOME")
    places = [
        Path(home, "bin/nvcc") if home else None,
        shutil.which("nvcc"),
        TOOLKIT / "bin/nvcc",
        *(
            nvcc
            for entry in sys.path
            if entry
            for nvcc in sorted(Path(entry).glob("nvidia/cu*/bin/nvcc"), reverse=True)
        ),
    ]
    return next((Path(place).absolute() for place in places if place and shutil.which(place)), None)


def source_fingerprint() -> str:
    sources = sorted(path for path in KERNELS.iterdir() if path.suffix in (".cu", ".cuh", ".h"))
    return fingerprint(*((path.name, sha256_of(path)) for path in sources))


def kernel_library(sm: int, progress: Callable[[str], None] = lambda message: None, again: bool = False) -> Path:
    """The shared library for compute capability `sm`, such as 90. Only a call that must compile it needs nvcc."""
    if sm < OLDEST_SM:
        raise TwostrokeError(
            f"the kernels need sm_{OLDEST_SM} (Ampere) or newer, not sm_{sm}. Export with --target cuda for this GPU."
        )
    return cached_file(library_name(sm), lambda out: _compile(sm, out, progress), again)


def library_name(sm: int) -> str:
    """In the cache. Any nvcc gives the same interface, so its version is no part of it: there may be none to ask."""
    return f"kernels-sm{sm}-{fingerprint(source_fingerprint(), FLAGS, platform.machine())}.so"


def _compile(sm: int, out: Path, progress: Callable[[str], None]) -> None:
    nvcc = find_nvcc()
    if nvcc is None:
        raise TwostrokeError(f"the kernels for sm_{sm} must be compiled, and there is no nvcc. {INSTALL}")
    progress(f"compiling the kernels for sm_{sm} with {nvcc}; this takes under a minute, once")
    command = [str(nvcc), *FLAGS, f"-gencode=arch=compute_{sm},code=sm_{sm}", "-I.", "-o", str(out)]
    # The wheels keep the runtime in lib, and their nvcc looks only in lib64.
    if ((libraries := nvcc.resolve().parent.parent / "lib") / "libcudart_static.a").exists():
        command.append(f"-L{libraries}")
    command += sorted(path.name for path in KERNELS.glob("*.cu"))
    try:
        run = subprocess.run(command, cwd=KERNELS, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise TwostrokeError(f"cannot run {nvcc}: {error.strerror}. {INSTALL}") from error
    if run.returncode:
        said = "\n".join((run.stdout + run.stderr).strip().splitlines()[-10:])
        raise TwostrokeError(
            f"{nvcc} could not compile the kernels for sm_{sm}:\n{said}\n"
            f"It must be recent enough to know that GPU, and needs g++ on the PATH. {INSTALL}"
        )
