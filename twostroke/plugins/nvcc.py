"""Chooses an nvcc that knows the GPU, and whose CUDA runtime the driver can run."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from twostroke.cuda_driver import driver_cuda, driver_runs, too_new, update_driver
from twostroke.errors import UnavailableError

TOOLKIT = Path("/usr/local/cuda")
OLDEST_RELEASE = (11, 8)  # the first with cudaLaunchKernelEx
_WHEEL_CUDA = 13  # that of the nvcc extra. NVIDIA's wheels for CUDA 12 hold no nvcc.


@dataclass(frozen=True)
class Nvcc:
    path: Path
    release: tuple[int, int]

    @property
    def cuda(self) -> str:
        return f"{self.release[0]}.{self.release[1]}"


def choose_nvcc(sm: int | None = None) -> Nvcc:
    """CUDA_HOME's if it fits, and otherwise the newest that does."""
    fitting = []
    faults = []
    for path in _installed():
        try:
            fitting.append(_examine(path, sm))
        except UnavailableError as fault:
            faults.append(str(fault))
    if not fitting:
        cause = f"no nvcc fits: {'; '.join(faults)}" if faults else "there is no nvcc"
        raise UnavailableError(f"{cause}. {_remedy()}")
    if fitting[0].path == _in_cuda_home():
        return fitting[0]
    return max(fitting, key=lambda nvcc: nvcc.release)


def _remedy() -> str:
    if driver_runs(_WHEEL_CUDA):
        return 'In a clone: pip install ".[nvcc]". Or install the CUDA toolkit, and set CUDA_HOME.'
    return (
        f"Install the last CUDA {driver_cuda()} toolkit or conda-forge's cuda-nvcc of that version, and set CUDA_HOME. "
        f"{update_driver(_WHEEL_CUDA)} to use the nvcc extra instead."
    )


def _in_cuda_home() -> Path | None:
    home = os.environ.get("CUDA_HOME")
    return Path(home, "bin/nvcc").absolute() if home else None


def _installed() -> list[Path]:
    places = [_in_cuda_home(), shutil.which("nvcc"), TOOLKIT / "bin/nvcc"]
    for entry in filter(None, sys.path):
        places += sorted(Path(entry).glob("nvidia/cu*/bin/nvcc"))
    programs = [Path(place).absolute() for place in places if place and shutil.which(place)]
    return list(dict.fromkeys(programs))


def _examine(path: Path, sm: int | None) -> Nvcc:
    release = re.search(r"release (\d+)\.(\d+)", _ask(path, "--version"))
    if release is None:
        raise UnavailableError(f"{path} does not give its version")
    nvcc = Nvcc(path, (int(release[1]), int(release[2])))
    if nvcc.release < OLDEST_RELEASE:
        raise UnavailableError(f"{path} is CUDA {nvcc.cuda}, which is too old for the kernels")
    if not driver_runs(nvcc.release[0]):
        raise UnavailableError(too_new(str(path), nvcc.release[0]))
    if sm is not None and f"sm_{sm}" not in _ask(path, "--list-gpu-code").split():
        raise UnavailableError(f"{path} is CUDA {nvcc.cuda}, which does not know sm_{sm}")
    return nvcc


def _ask(path: Path, option: str) -> str:
    try:
        return subprocess.run([path, option], capture_output=True, text=True, errors="replace").stdout
    except OSError as error:
        raise UnavailableError(f"{path} cannot be run ({error.strerror})") from error
