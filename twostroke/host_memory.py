"""How much memory this process can take, and giving back what it has freed."""

import ctypes
import gc
import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")
_CGROUP = Path("/sys/fs/cgroup")


def available_memory() -> float:
    """In bytes, with any swap. Cached files count as free, since the kernel drops them when it must."""
    try:
        machine = _figures(_PROC / "meminfo")
        swap = 1024 * machine["SwapFree:"]
        limits = [1024 * machine["MemAvailable:"] + swap, *_room_in_cgroups(swap)]
        addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
        if addresses != resource.RLIM_INFINITY:
            limits.append(addresses - 1024 * _figures(_PROC / "self/status")["VmSize:"])
    except (OSError, KeyError):
        return math.inf
    return max(min(limits), 0)


def memory_limit() -> int:
    """In bytes, used or not: the machine's, within a container's limit and the process's."""
    limits = [float(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))]
    with suppress(OSError):
        for version, group in _cgroups():
            with suppress(OSError):
                limits.append(_number(group / ("memory.max" if version == 2 else "memory.limit_in_bytes")))
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
    if addresses != resource.RLIM_INFINITY:
        limits.append(addresses // 2)  # libraries and threads reserve much of it
    return int(min(limits))


def release_memory() -> None:
    """Frees a torch model that nothing refers to any more. It has cycles."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps what is freed below anything that is still in use, and that counts as resident."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def _cgroups() -> Iterator[tuple[int, Path]]:
    """The version and folder of the process's group, and of each above it. A container may see its own as the root."""
    for line in (_PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for each in group, *group.parents:
            if not controllers:
                yield 2, _CGROUP / each
            elif "memory" in controllers.split(","):
                yield 1, _CGROUP / "memory" / each


def _room_in_cgroups(swap: float) -> Iterator[float]:
    for version, group in _cgroups():
        with suppress(OSError, KeyError):  # that group has no limit on memory, or is hidden
            yield _room_in_version_2(group, swap) if version == 2 else _room_in_version_1(group, swap)


def _room_in_version_2(group: Path, swap: float) -> float:
    used = _figures(group / "memory.stat")
    room = _number(group / "memory.max") - _number(group / "memory.current")
    with suppress(OSError):
        swap = min(swap, _number(group / "memory.swap.max") - _number(group / "memory.swap.current"))
    return room + used["active_file"] + used["inactive_file"] + swap


def _room_in_version_1(group: Path, swap: float) -> float:
    used = _figures(group / "memory.stat")
    room = _number(group / "memory.limit_in_bytes") - _number(group / "memory.usage_in_bytes") + swap
    with suppress(OSError):
        with_swap = _number(group / "memory.memsw.limit_in_bytes") - _number(group / "memory.memsw.usage_in_bytes")
        room = min(room, with_swap)
    return room + used["total_active_file"] + used["total_inactive_file"]


def _number(file: Path) -> float:
    text = file.read_text().strip()
    return int(text) if text.isdecimal() else math.inf


def _figures(file: Path) -> dict[str, int]:
    """From the lines that have a name and then a number."""
    lines = map(str.split, file.read_text().splitlines())
    return {words[0]: int(words[1]) for words in lines if words[1:] and words[1].isdecimal()}
