"""The paged KV cache that our CPU attention reads."""

import os
import resource
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from twostroke.bundle.manifest import DecoderManifest
from twostroke.cpu_kernels import PAGE_SIZE
from twostroke.runtime.backends.onnxruntime.cache import count_pages
from twostroke.runtime.backends.onnxruntime.memory import HostMemory
from twostroke.runtime.batch import Batch, Limits, PageCopy

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class PagePool:
    """All of its pages get their addresses at once, and take memory when they are first written. Nothing ever moves."""

    page_size = PAGE_SIZE
    moves = 0

    def __init__(self, manifest: DecoderManifest, limits: Limits) -> None:
        self.memory = HostMemory()
        if limits.cache_bytes is None:
            limits = replace(limits, cache_bytes=_usable_memory() // 2)
        self.page_count = count_pages(manifest, limits, PAGE_SIZE, self.memory)
        self.tensors: list[Any] = []  # in the order of the manifest's state
        for tensor in manifest.state:
            heads, head_size = tensor.entry
            self.tensors.append(self.memory.zeros((self.page_count, heads, PAGE_SIZE * head_size)))

    def place(self, batch: Batch) -> tuple[Batch, range]:
        return batch, range(self.page_count)

    def copy(self, copy: PageCopy) -> None:
        for tensor in self.tensors:
            tensor[copy.destination] = tensor[copy.source]


def _usable_memory() -> int:
    """The machine's, within a container's limit and the process's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            limits.append(int(Path(file).read_text()))
    addresses, _ = resource.getrlimit(resource.RLIMIT_AS)
    if addresses != resource.RLIM_INFINITY:
        limits.append(addresses // 2)  # libraries and threads reserve much of it
    return min(limits)
