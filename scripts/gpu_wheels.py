"""Prepares the wheels that `make gpu-check` needs on an offline machine with torch, transformers and nvcc."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from install_pycuda import run

SCRIPTS = Path(__file__).parent
# Those that neither torch nor transformers brings. Such a machine's own onnx and onnxruntime are often too old.
PACKAGES = (
    *("llguidance", "msgspec", "polygraphy"),
    *("ml_dtypes", "onnx", "onnx-ir", "onnxruntime", "onnxscript"),
)
MOST_BYTES = 40_000_000


def find_python(version: str) -> str:
    """pycuda is compiled against that Python's headers, so it must be here."""
    if not re.fullmatch(r"3\.\d+", version):
        sys.exit(f"error: the Python version is {version!r}. Give one such as 3.12.")
    ask = "import sys; print('%d.%d' % sys.version_info[:2], sys.executable)"
    environment = os.environ | {"PYENV_VERSION": version}  # or pyenv's python3.12 runs only if it is the current one
    for program in filter(None, [sys.executable, shutil.which(f"python{version}")]):
        answer = subprocess.run([program, "-c", ask], env=environment, capture_output=True, text=True).stdout
        found, _, path = answer.strip().partition(" ")
        if found == version:
            return path
    sys.exit(f"error: there is no python{version} to compile pycuda for. Install it, or name it: PYTHON=/path/python.")


def gather(python: str, work: Path) -> list[Path]:
    run(python, "-m", "venv", work / "venv")  # for a pip of that version
    inside = work / "venv/bin/python"
    download = ["download", "--no-deps", "--only-binary=:all:", "--constraint", str(SCRIPTS.parent / "constraints.txt")]
    run(inside, "-m", "pip", "--quiet", "--disable-pip-version-check", *download, "--dest", work, *PACKAGES)
    run(inside, SCRIPTS / "install_pycuda.py", "--wheel-dir", work)
    return sorted(work.glob("*.whl"))


def publish(wheels: list[Path], out: Path) -> None:
    size = sum(wheel.stat().st_size for wheel in wheels)
    if size > MOST_BYTES:
        largest = max(wheels, key=lambda wheel: wheel.stat().st_size)
        sys.exit(
            f"error: the wheels take {size / 1e6:.1f} MB, over the limit of {MOST_BYTES / 1e6:.0f} MB. "
            f"The largest is {largest.name}. Leave one out of PACKAGES in {__file__}."
        )
    out.mkdir(parents=True, exist_ok=True)
    for old in out.glob("*.whl"):  # pip installs nothing if it is given two versions of one package
        old.unlink()
    for wheel in wheels:
        shutil.copy(wheel, out)
    print(f"{len(wheels)} wheels, {size / 1e6:.1f} MB, are in {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder, whose wheels are replaced")
    own_version = platform.python_version().rpartition(".")[0]
    parser.add_argument("--python-version", default=own_version, help="that machine's; default: this Python's")
    arguments = parser.parse_args()
    python = find_python(arguments.python_version)
    with tempfile.TemporaryDirectory() as work:
        publish(gather(python, Path(work)), arguments.out)


if __name__ == "__main__":
    main()
