"""Compiles pycuda for this Python and installs it, with no CUDA toolkit and no driver.

PyPI has only pycuda's source, whose own build wants a toolkit's headers, its cuRAND and its stub of the driver.
This needs only g++ and Python's headers.
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PYCUDA = "pycuda==2026.1"
# cuda.h and cudaProfiler.h. An early cuda.h names only functions that every CUDA 12 and 13 driver has.
HEADERS = ("nvidia-cuda-runtime-cu12==12.1.105", "nvidia-cuda-profiler-api==13.0.85")


def run(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"error: this failed, for the reason above: {' '.join(map(str, command))}")


def pip(*arguments: str | Path) -> None:
    run(sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments)


def build_wheel(work: Path) -> Path:
    if not shutil.which("g++"):
        sys.exit("error: compiling pycuda needs g++, which is not on the PATH. Install it.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit(f"error: compiling pycuda needs the headers of {sys.executable}. On Debian, install python3-dev.")

    pip("install", "--no-deps", "--target", work / "headers", *HEADERS)
    pip("download", "--no-deps", "--no-binary", "pycuda", "--dest", work, PYCUDA)
    (archive,) = work.glob("pycuda-*.tar.gz")
    run("tar", "--extract", "--no-same-owner", "--file", archive, "--directory", work)
    source = work / archive.name.removesuffix(".tar.gz")

    # The linker takes only the driver's name from this. The functions are found in the real one, on import.
    run("g++", "-shared", "-Wl,-soname,libcuda.so.1", "-xc++", "/dev/null", "-o", work / "libcuda.so")
    settings = {
        "CUDA_ROOT": str(work),
        "CUDA_INC_DIR": [str(folder) for folder in work.glob("headers/nvidia/*/include")],
        "CUDADRV_LIBNAME": [],
        "CUDA_ENABLE_CURAND": False,
        # It only passes calls on to the driver, so it may as well compile fast. Its warnings would bury an error.
        "CXXFLAGS": ["-O1", "-g0", "-w"],
        "LDFLAGS": ["-s", "-Wl,--no-as-needed", str(work / "libcuda.so")],
    }
    (source / "siteconf.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))

    print(f"compiling {PYCUDA}; this takes a minute or two", file=sys.stderr)
    pip("wheel", "--no-deps", "--wheel-dir", work, source)
    (wheel,) = work.glob("pycuda-*.whl")
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel-dir", type=Path, metavar="DIR", help="leave the wheel here, and install nothing")
    folder = parser.parse_args().wheel_dir
    with tempfile.TemporaryDirectory() as work:
        wheel = build_wheel(Path(work))
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(wheel, folder)
        else:
            pip("install", "--force-reinstall", "--no-deps", wheel)  # over a build that this driver cannot load
            pip("install", wheel)  # what it depends on


if __name__ == "__main__":
    main()
