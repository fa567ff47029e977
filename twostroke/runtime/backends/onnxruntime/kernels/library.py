"""Compiles the kernels for this CPU, and rewrites a graph to use them. Both are done once for each user."""

import os
import shutil
import subprocess
import warnings
from functools import cache
from pathlib import Path

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from twostroke.bundle import names
from twostroke.errors import TwostrokeError, UnavailableError, summary
from twostroke.user_cache import cached_file, file_digest, fingerprint

SWITCH = "TWOSTROKE_CPU_KERNELS"
HERE = Path(__file__).parent
FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wl,-z,nodelete")
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS = ((*_AVX512, "avx512_vnni"), _AVX512, (*_AVX2, "avx_vnni"), _AVX2)  # the fastest first


def runnable_sets() -> list[tuple[str, ...]]:
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [each for each in INSTRUCTION_SETS if flags.issuperset(each)]


def kernel_library() -> Path:
    """Raises if the kernels cannot run here. Only a call that must compile them needs a compiler."""
    if os.environ.get(SWITCH) == "0":
        raise UnavailableError(f"{SWITCH} is 0.")
    if not (runnable := runnable_sets()):
        raise UnavailableError("they need an x86-64 CPU with AVX2.")
    flags = (*FLAGS, *(f"-m{name.replace('_', '')}" for name in runnable[0]))

    def make(out: Path) -> None:
        compiler = os.environ.get("CXX", "").split() or ["c++"]
        if not shutil.which(compiler[0]):
            raise TwostrokeError(f"there is no {compiler[0]} to compile them with. Install g++, or set CXX.")
        command = [*compiler, *flags, str(HERE / "src/library.cpp"), "-o", str(out)]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if run.returncode:
            cause = next((line for line in run.stderr.splitlines() if "error" in line), run.stderr.strip())
            raise TwostrokeError(f"{compiler[0]} could not compile them ({cause}). Set CXX to g++ or clang++.")

    return cached_file(f"cpu-kernels-{fingerprint(_digests('src/*'), flags)}.so", make)


def register_kernels(options: ort.SessionOptions) -> Path:
    try:
        options.register_custom_ops_library(str(library := kernel_library()))
    except (OSError, Fail) as error:
        raise TwostrokeError(f"they cannot be loaded ({summary(error)}). Delete the cache, or move it.") from error
    return library


def with_kernels(graph: Path, options: ort.SessionOptions) -> bytes | None:
    """Registers the kernels, and returns the graph that uses them. None leaves it to onnxruntime's own."""

    def make(out: Path) -> None:
        from twostroke.runtime.backends.onnxruntime.kernels.rewrite import rewritten

        out.write_bytes(rewritten(graph))

    try:
        register_kernels(options)
        model = cached_file(f"cpu-graph-{fingerprint(_digests('*.py'), file_digest(graph))}", make).read_bytes()
    except UnavailableError:
        return None
    except (TwostrokeError, OSError) as error:
        warnings.warn(f"twostroke is running without its CPU kernels, more slowly: {error}", stacklevel=1)
        return None
    options.add_session_config_entry("twostroke.weights", str(graph.with_name(names.WEIGHTS)))
    options.add_session_config_entry("twostroke.threads", str(options.intra_op_num_threads))
    return model


@cache
def _digests(pattern: str) -> list[str]:
    return [file_digest(file) for file in sorted(HERE.glob(pattern))]
