"""How many threads to run by default. joblib could say, but it is slow to import, and it starts lscpu."""

import math
import os
from contextlib import suppress
from pathlib import Path

from twostroke.errors import TwostrokeError

THREADS_VARIABLE = "TWOSTROKE_THREADS"
MOST_THREADS = 4096
_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")
# Each holds a quota and then its period, for version 2 of cgroups and for version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores() -> int:
    """Physical cores, within the process's affinity mask and its container's CPU quota."""
    chosen = os.environ.get(THREADS_VARIABLE)
    if chosen:
        if not chosen.isdecimal() or not 1 <= int(chosen) <= MOST_THREADS:
            raise TwostrokeError(f"{THREADS_VARIABLE} must be a number from 1 to {MOST_THREADS:,}, not {chosen!r}.")
        return int(chosen)
    cores = len({_core_of(cpu) for cpu in os.sched_getaffinity(0)})
    return min(cores, _quota() or cores)


def _core_of(cpu: int) -> str:
    """The same for all the hardware threads of one core."""
    try:
        return (_CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text().strip()
    except OSError:
        return str(cpu)


def _quota() -> int | None:
    """In cores, rounded up. None if there is no limit."""
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            quota, period = (int(word) for file in files for word in (_CGROUP / file).read_text().split())
            if quota > 0 and period > 0:
                return math.ceil(quota / period)
    return None
