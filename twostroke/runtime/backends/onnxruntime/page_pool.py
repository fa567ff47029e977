"""The paged KV cache that our CPU attention reads."""

from dataclasses import replace
from typing import Any

from twostroke.bundle.manifest import DecoderManifest, StateTensor
from twostroke.cpu_kernels import PAGE_SIZE, page_words
from twostroke.host_memory import memory_limit
from twostroke.runtime.backends.onnxruntime.cache import budget_of
from twostroke.runtime.backends.onnxruntime.memory import Binding, HostMemory
from twostroke.runtime.batch import Batch, Limits, PageCopy
from twostroke.runtime.capacity import plan_capacity


class PagePool:
    """All of its pages get their addresses at once, and take memory when they are first written. Nothing ever moves."""

    version = 0

    def __init__(self, manifest: DecoderManifest, limits: Limits) -> None:
        self.memory = HostMemory()
        if limits.cache_bytes is None:
            limits = replace(limits, cache_bytes=memory_limit() // 2)
        self._bits = manifest.cpu_cache_bits
        self.capacity = plan_capacity(manifest.state, self._entry_bytes, limits, PAGE_SIZE, budget_of(limits))
        self._state = manifest.state_of_kind("paged")
        self.tensors: list[Any] = []  # of 32-bit words, which only the kernel reads as numbers
        for tensor in self._state:
            heads, head_size = tensor.entry
            shape = (self.capacity.rows_of(tensor), heads, page_words(head_size, self._bits))
            self.tensors.append(self.memory.zeros(shape))

    def bindings(self) -> list[Binding]:
        return self.memory.bindings(self._state, self.tensors)

    def place(self, batch: Batch) -> Batch:
        return batch

    def copy(self, copy: PageCopy) -> None:
        for described, tensor in zip(self._state, self.tensors, strict=True):
            if self.capacity.is_windowed(described) == copy.windowed:
                tensor[copy.destination] = tensor[copy.source]

    def _entry_bytes(self, tensor: StateTensor) -> int:
        if tensor.kind != "paged":
            return self.memory.entry_bytes(tensor)
        heads, head_size = tensor.entry
        return heads * page_words(head_size, self._bits) * self.memory.item_size // PAGE_SIZE
