"""Builds the kernels' own sources for the CPU. The library has the same C interface, takes host pointers, ignores the
stream and has finished when a call returns."""

import functools
import platform
import subprocess
import tempfile
from pathlib import Path

from twostroke.plugins.compile import KERNELS, source_fingerprint
from twostroke.user_cache import cached_file, fingerprint

SHIM = Path(__file__).parent / "shim"
COMPILER = [
    *("g++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wall", "-Werror"),
    # The fibers jump between stacks, which a shadow stack would forbid.
    *("-Wno-unknown-pragmas", "-fcf-protection=none", "-include", str(SHIM / "cuda.h"), f"-I{SHIM}", f"-I{KERNELS}"),
]
# The kernels' flags, and the shim's.
BUILDS = {
    None: (["-O2"], ["-O3"]),
    "address": (["-Og", "-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover"], ["-O3"]),
    "thread": (["-Og", "-g1", "-fsanitize=thread"], ["-O3", "-DSHIM_TSAN"]),
}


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
