"""Whether onnxruntime is installed whole, and whether its CUDA provider can start here.

The distributions onnxruntime and onnxruntime-gpu own one folder. Installing either overwrites the other's files, and
uninstalling either deletes them, while pip goes on listing the other as installed.
"""

import ctypes
import importlib
import io
from contextlib import redirect_stdout
from typing import Any

from twostroke.cuda_driver import driver_runs, too_new, update_driver
from twostroke.errors import UnavailableError, summary

CUDA = "CUDAExecutionProvider"
_INSTALL_GPU = 'pip install "onnxruntime-gpu[cuda,cudnn]>=1.32,<2"'
_PYPI_CUDA = 13  # that of onnxruntime-gpu 1.32


def check_onnxruntime() -> Any:
    """Returns the module."""
    try:
        ort = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise UnavailableError(f"onnxruntime cannot be imported ({summary(error)}). {_reinstall()}") from error
    if not hasattr(ort, "InferenceSession"):  # Python imports the folder that was left, as an empty package
        raise UnavailableError(
            "onnxruntime's files are gone: it shares them with onnxruntime-gpu, and uninstalling either deletes them. "
            f"{_reinstall()}"
        )
    return ort


def check_cuda_provider() -> None:
    ort = check_onnxruntime()
    if CUDA not in ort.get_available_providers():
        if _has_gpu_distribution():
            raise UnavailableError(f"the CPU's onnxruntime was installed over onnxruntime-gpu. {_reinstall()}")
        if not driver_runs(_PYPI_CUDA):
            raise UnavailableError(f"onnxruntime has no CUDA provider. {_driver_too_old(_PYPI_CUDA)}")
        raise UnavailableError(f"onnxruntime has no CUDA provider. Leave it installed, and add one: {_INSTALL_GPU}.")
    if release := getattr(ort, "cuda_version", None):  # a build from source may not say
        cuda = int(release.partition(".")[0])
        if not driver_runs(cuda):
            raise UnavailableError(_driver_too_old(cuda))
        _check_libraries(ort, cuda)


def _check_libraries(ort: Any, cuda: int) -> None:
    with redirect_stdout(io.StringIO()):  # where it lists what it could not load
        ort.preload_dlls()
    for library in f"libcudart.so.{cuda}", f"libcublas.so.{cuda}":
        try:
            ctypes.CDLL(library)
        except OSError as error:
            raise UnavailableError(f"onnxruntime-gpu cannot load {library}. Install it: {_INSTALL_GPU}.") from error


def _driver_too_old(cuda: int) -> str:
    return f"{too_new('onnxruntime-gpu', cuda)}. {update_driver(cuda)}, or export the model with --target tensorrt."


def _reinstall() -> str:
    distribution = "onnxruntime-gpu" if _has_gpu_distribution() else "onnxruntime"
    return f'Mend it: pip install --force-reinstall --no-deps "{distribution}>=1.32,<2".'


def _has_gpu_distribution() -> bool:
    from importlib import metadata  # slow to import, and only an error needs it

    return any(metadata.distributions(name="onnxruntime-gpu"))
