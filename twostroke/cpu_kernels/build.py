"""Compiles the kernels for one instruction set, once for each user."""

import hashlib
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from twostroke.errors import TwostrokeError, summary
from twostroke.user_cache import cached_file, fingerprint

Instructions = tuple[str, ...]  # as /proc/cpuinfo names them

HERE = Path(__file__).parent
FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wl,-z,nodelete"),
    "-pthread",
    "-ffp-contract=off",  # or the compiler could round one formula in two ways, for a prompt and for a decoded token
)
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS: dict[Instructions, str] = {  # the fastest first
    (*_AVX512, "avx512_vnni"): "AVX-512 with VNNI",
    _AVX512: "AVX-512",
    (*_AVX2, "avx_vnni"): "AVX2 with VNNI",
    _AVX2: "AVX2",
}


def library_name(instructions: Instructions) -> str:
    """In the cache. The compiler is no part of it: there may be none to ask."""
    return f"cpu-kernels-{fingerprint(source_digests('src/*'), _flags(instructions))}.so"


def compile_library(instructions: Instructions, again: bool = False) -> Path:
    """Only a call that must compile it needs a compiler."""

    def make(out: Path) -> None:
        compiler = _compiler()
        if not shutil.which(compiler[0]):
            raise TwostrokeError(f"there is no {compiler[0]} to compile them with. Install g++, or set CXX.")
        command = [*compiler, *_flags(instructions), str(HERE / "src/library.cpp"), "-o", str(out)]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if run.returncode:
            cause = next((line for line in run.stderr.splitlines() if "error" in line), run.stderr.strip())
            raise TwostrokeError(f"{compiler[0]} could not compile them ({cause}). Set CXX to g++ or clang++.")

    try:
        return cached_file(library_name(instructions), make, again)
    except OSError as error:
        raise TwostrokeError(f"they could not be compiled ({summary(error)}). Set CXX to g++ or clang++.") from error


def compiler_identity() -> object:
    """It changes when the compiler is chosen anew, installed or upgraded."""
    programs = filter(None, map(shutil.which, _compiler()))
    return _compiler(), [(program, Path(program).stat().st_mtime_ns) for program in programs]


@cache
def source_digests(pattern: str) -> list[str]:
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(HERE.glob(pattern))]


def _compiler() -> list[str]:
    return os.environ.get("CXX", "").split() or ["c++"]


def _flags(instructions: Instructions) -> tuple[str, ...]:
    return (*FLAGS, *(f"-m{name.replace('_', '')}" for name in instructions))
