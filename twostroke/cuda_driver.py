"""Which CUDA the NVIDIA driver runs: anything built for its own major version or an earlier one."""

import ctypes

LIBRARY = "libcuda.so.1"
_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


def driver_cuda() -> int | None:
    """The major version, or None if there is no driver. This needs no package, and does not start CUDA."""
    version = ctypes.c_int(0)
    try:
        status = ctypes.CDLL(LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    if status or not version.value:
        return None
    return version.value // 1000


def driver_runs(cuda: int) -> bool:
    """With no driver nothing is ruled out: what is built there is for another machine."""
    driver = driver_cuda()
    return driver is None or cuda <= driver


def too_new(subject: str, cuda: int) -> str:
    return f"{subject} is for CUDA {cuda}, and this machine's driver runs only CUDA {driver_cuda()}"


def update_driver(cuda: int) -> str:
    if cuda in _FIRST_DRIVERS:
        return f"Update the driver to {_FIRST_DRIVERS[cuda]} or later"
    return f"Update the driver to one for CUDA {cuda}"
