"""Builds cpp_shell.cpp against a TensorRT SDK's headers."""

import shutil
from pathlib import Path

from twostroke.errors import TwostrokeError
from twostroke.plugins.compile import run_nvcc
from twostroke.plugins.nvcc import choose_nvcc

HEADER = "NvInferRuntime.h"


def build_cpp_shell(kernels: Path, tensorrt_root: Path, out: Path) -> Path:
    """Writes the plugin's library, and beside it the kernels' one, which it loads."""
    root = tensorrt_root.expanduser()
    headers = next(
        (file.parent for pattern in ("include", "include/*") for file in root.glob(f"{pattern}/{HEADER}")), None
    )
    if headers is None:
        raise TwostrokeError(f"{root} has no include/{HEADER}. Give a TensorRT SDK, or a clone of NVIDIA/TensorRT.")
    nvcc = choose_nvcc()
    out.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(kernels, out / "libtwostroke_kernels.so")
    plugin = out / "libtwostroke_tensorrt.so"
    source = Path(__file__).with_suffix(".cpp")
    linking = (f"-L{out}", "-ltwostroke_kernels", "-ldl", "-Xlinker=-rpath=$ORIGIN")
    run = run_nvcc(nvcc, plugin, "-isystem", str(headers), str(source), *linking)
    if run.returncode:
        raise TwostrokeError(f"the plugin does not compile against {headers}:\n{run.stdout}{run.stderr}")
    return plugin
