"""The state's memory on the GPU: a pool of pages, one of a window's pages, and one of slots."""

from collections.abc import Sequence

import numpy as np

from twostroke.bundle.manifest import DecoderManifest, StateTensor
from twostroke.plugins.binding import Copy, Kernels
from twostroke.runtime.backends.gpu import Device
from twostroke.runtime.batch import Capacity, Limits, PageCopy
from twostroke.runtime.capacity import Budget, plan_capacity

# For the rows that round a batch up to its CUDA graph's size. The scheduler's page or slot p is a pool's p + 1.
FILLER_PAGE = 0
_FIRST_PAGES = 512
_FIRST_SLOTS = 4
_COPIES_A_LAUNCH = 64


class Pools:
    def __init__(
        self, device: Device, kernels: Kernels, manifest: DecoderManifest, limits: Limits, most_pages: int
    ) -> None:
        assert manifest.page_size is not None
        free = device.free_bytes()
        spare = free // 10 if limits.cache_bytes is None else 0  # for TensorRT, which wants some for each CUDA graph
        self.capacity = capacity = _plan(manifest, limits, free - spare, most_pages)
        paged = manifest.state_of_kind("paged")
        whole = [tensor for tensor in paged if not capacity.is_windowed(tensor)]
        windowed = [tensor for tensor in paged if capacity.is_windowed(tensor)]
        self.pages = Pool(device, kernels, whole, capacity.page_size, capacity.pages + 1, spare)
        self.window = Pool(device, kernels, windowed, capacity.page_size, capacity.window_pages + 1, spare)
        self.slots = Pool(device, kernels, manifest.state_of_kind("slot"), 1, capacity.slots + 1, spare)
        self.all = (self.pages, self.window, self.slots)
        for pool, first in zip(self.all, (_FIRST_PAGES, _FIRST_PAGES, _FIRST_SLOTS), strict=True):
            pool.grow(min(first, pool.limit))

    def bindings(self) -> dict[str, int]:
        return self.pages.bindings() | self.window.bindings() | self.slots.bindings()

    def sizes(self) -> dict[StateTensor, int]:
        return {tensor: pool.size for pool in self.all for tensor in pool.tensors}


def _plan(manifest: DecoderManifest, limits: Limits, free: int, most_pages: int) -> Capacity:
    assert manifest.page_size is not None
    sizes = [tensor.entry_bytes * (manifest.page_size if tensor.kind == "paged" else 1) for tensor in manifest.state]
    fillers = sum(sizes)
    if limits.cache_bytes is None:
        fewest = min(filter(None, (len(manifest.state_of_kind(kind)) for kind in ("paged", "slot"))))
        affordable = int(free / (1 + 1 / fewest))  # growing holds one tensor twice
        budget = Budget(affordable - fillers, "Free some GPU memory, or lower max_batch.")
    else:
        budget = Budget(limits.cache_bytes - fillers, "Raise cache_bytes.")
    return plan_capacity(
        manifest.state, lambda tensor: tensor.entry_bytes, limits, manifest.page_size, budget, most_pages - 1
    )


class Pool:
    """Starts small and doubles, so that a model which claims a long context stays small on a short run.

    A slot is a page of one entry.
    """

    def __init__(
        self, device: Device, kernels: Kernels, tensors: Sequence[StateTensor], page_size: int, limit: int, spare: int
    ) -> None:
        self.tensors = tensors
        self.limit = limit
        self.size = 0  # pages
        self.addresses: list[int] = []
        self._device = device
        self._kernels = kernels
        self._page_size = page_size
        self._spare = spare
        self._token_bytes = [tensor.entry_bytes for tensor in tensors]
        self._names = [(tensor.input, tensor.output) for tensor in tensors]
        self._table = device.pinned(3 * len(tensors) + 3 * _COPIES_A_LAUNCH, np.int32)  # addresses, token bytes, copies
        self._table_address = device.allocate(self._table.nbytes)

    def bindings(self) -> dict[str, int]:
        """Past and present at one address, so that the plugin updates the cache in place."""
        return {name: address for pair, address in zip(self._names, self.addresses, strict=True) for name in pair}

    def next_size(self, pages: int) -> int:
        """That many pages and at least twice today's, as far as the memory that is free now allows."""
        if not self.tensors:
            return self.limit
        moved = self.size * self._page_size * max(self._token_bytes)
        room = self._device.free_bytes() - self._spare - moved
        affordable = self.size + room // (self._page_size * sum(self._token_bytes))
        return min(max(pages, 2 * self.size), self.limit, affordable)

    def grow(self, pages: int) -> None:
        """Moves the tensors. If it fails half way, each of them still holds all of the old pages."""
        assert self.size < pages <= self.limit
        for index, token_bytes in enumerate(self._token_bytes):
            new = self._device.allocate(pages * self._page_size * token_bytes)
            if index == len(self.addresses):
                self.addresses.append(new)
            else:
                self._device.copy(new, self.addresses[index], self.size * self._page_size * token_bytes)
                old = self.addresses[index]
                self.addresses[index] = new
                self._device.free(old)
        self.size = pages

    def copy(self, copies: Sequence[PageCopy]) -> None:
        """In order: a launch ends before a copy that touches a page which an earlier one of it touches, and writes."""
        if not self.tensors:
            return
        together: list[PageCopy] = []
        for copy in copies:
            clash = any(copy.source == each.destination or copy.destination in each[:2] for each in together)
            if clash or len(together) == _COPIES_A_LAUNCH:
                self._launch(together)
                together = []
            together.append(copy)
        self._launch(together)

    def _launch(self, copies: list[PageCopy]) -> None:
        count = len(self.addresses)
        address = self._table_address
        self._table[: 2 * count].view(np.uint64)[:] = self.addresses
        self._table[2 * count : 3 * count] = self._token_bytes
        self._table[3 * count :][: 3 * len(copies)] = (np.array(copies)[:, :3] + np.array([1, 1, 0])).ravel()
        self._device.upload(address, self._table)
        call = Copy(address, address + 8 * count, address + 12 * count, count, len(copies), self._page_size)
        self._kernels.launch(call, self._device.stream)
        self._device.synchronize()  # the table is about to be written again
