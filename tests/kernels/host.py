"""Builds the kernels' own sources for the CPU. The library has the same C interface, takes host pointers, ignores the
stream and has finished when a call returns."""

import ctypes
import functools
import platform
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from twostroke.plugins.compile import KERNELS, source_fingerprint
from twostroke.user_cache import cached_file, fingerprint

SHIM = Path(__file__).parent / "shim"
COMPILER = [
    *("g++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wall", "-Werror"),
    # The fibers jump between stacks, which a shadow stack would forbid.
    *("-Wno-unknown-pragmas", "-fcf-protection=none", "-include", str(SHIM / "cuda.h"), f"-I{SHIM}", f"-I{KERNELS}"),
]
# nvcc fuses a product and a sum into one rounding. g++ does so from -O2, and on x86 only if told of the instruction.
FUSE = ["-ffp-contract=fast", *(["-mfma"] if platform.machine() == "x86_64" else [])]
# The kernels' flags, and the shim's.
BUILDS = {
    None: (["-O2", *FUSE], ["-O3"]),
    "address": (["-Og", "-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover"], ["-O3"]),
    "thread": (["-Og", "-g1", "-fsanitize=thread"], ["-O3", "-DSHIM_TSAN"]),
}
ACTIVITY = np.dtype([(name, np.int64) for name in ("launch", "copied_bytes", "overlapped_bytes", "warp_instructions")])


@functools.cache
def host_library(sanitizer: str | None = None) -> Path:
    kernel_flags, shim_flags = BUILDS[sanitizer]

    def build(out: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            run = functools.partial(subprocess.run, cwd=folder, check=True)
            run([*COMPILER, *kernel_flags, "-c", "-xc++", *sorted(KERNELS.glob("*.cu"))])
            run([*COMPILER, *shim_flags, "-c", *sorted(SHIM.glob("*.cpp"))])
            run(["g++", "-shared", *kernel_flags, "-o", out, *sorted(Path(folder).glob("*.o"))])

    compiler = subprocess.check_output(["g++", "--version"])
    recipe = [path.read_bytes() for path in (Path(__file__), *sorted(SHIM.iterdir()))]
    key = fingerprint(source_fingerprint(), recipe, compiler, platform.machine())
    return cached_file(f"kernels-host-{sanitizer or 'plain'}-{key}.so", build)


def watch(work, most_blocks=100_000) -> np.ndarray:
    """The ACTIVITY of each block that `work()` runs in the plain build. fibers.cpp says what the fields mean."""
    shim_watch = ctypes.CDLL(str(host_library())).shim_watch
    shim_watch.argtypes = ctypes.c_void_p, ctypes.c_int64
    blocks = np.zeros(most_blocks, ACTIVITY)
    shim_watch(blocks.ctypes.data, most_blocks)
    try:
        work()
    finally:
        count = shim_watch(None, 0)
    return blocks[:count]
