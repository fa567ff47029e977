"""The paged KV cache, on the GPU."""

from collections.abc import Sequence

import numpy as np

from twostroke.bundle.manifest import DecoderManifest
from twostroke.errors import TwostrokeError
from twostroke.plugins.binding import Copy, Kernels
from twostroke.runtime.backends.gpu import Device
from twostroke.runtime.backends.tensorrt.spec import entry_bytes
from twostroke.runtime.batch import PageCopy

FILLER_PAGE = 0  # for the rows that round a batch up to its CUDA graph's size. The scheduler's page p is page p + 1.
_FIRST_PAGES = 512
_COPIES_A_LAUNCH = 64


class Pool:
    """Starts small and doubles, so that a model which claims a long context stays small on a short run."""

    def __init__(
        self, device: Device, kernels: Kernels, manifest: DecoderManifest, most: int, budget: int | None
    ) -> None:
        assert manifest.page_size is not None
        self._device, self._kernels, self._page_size = device, kernels, manifest.page_size
        self._token_bytes = [entry_bytes(tensor) for tensor in manifest.state]
        self._names = [(tensor.input, tensor.output) for tensor in manifest.state]
        page_bytes = self._page_size * sum(self._token_bytes)
        free = device.free_bytes()
        self._spare = free // 10 if budget is None else 0  # for TensorRT, which wants some for each CUDA graph
        # Growing holds one tensor twice.
        affordable = int((free - self._spare) / (1 + 1 / len(self._token_bytes))) if budget is None else budget
        self.limit = min(most, affordable // page_bytes)
        if self.limit < 2:
            raise TwostrokeError(
                f"the KV cache needs at least {2 * page_bytes:,} bytes, and may have {affordable:,}. "
                + ("Raise cache_bytes." if budget else "Free some GPU memory, or lower max_batch.")
            )
        self.pages = 0
        self.addresses: list[int] = []
        count = len(self._token_bytes)
        self._table = device.pinned(3 * count + 3 * _COPIES_A_LAUNCH, np.int32)  # addresses, token bytes, copies
        self._table_address = device.allocate(self._table.nbytes)
        self.grow(min(_FIRST_PAGES, self.limit))

    def bindings(self) -> dict[str, int]:
        """Past and present at one address, so that the plugin updates the cache in place."""
        return {name: address for pair, address in zip(self._names, self.addresses, strict=True) for name in pair}

    def next_size(self, pages: int) -> int:
        """That many pages and at least twice today's, as far as the memory that is free now allows."""
        moved = self.pages * self._page_size * max(self._token_bytes)
        room = self._device.free_bytes() - self._spare - moved
        affordable = self.pages + room // (self._page_size * sum(self._token_bytes))
        return min(max(pages, 2 * self.pages), self.limit, affordable)

    def grow(self, pages: int) -> None:
        """Moves the tensors. If it fails half way, each of them still holds all of the old pages."""
        assert self.pages < pages <= self.limit
        for index, token_bytes in enumerate(self._token_bytes):
            new = self._device.allocate(pages * self._page_size * token_bytes)
            if index == len(self.addresses):
                self.addresses.append(new)
            else:
                self._device.copy(new, self.addresses[index], self.pages * self._page_size * token_bytes)
                old, self.addresses[index] = self.addresses[index], new
                self._device.free(old)
        self.pages = pages

    def copy(self, copies: Sequence[PageCopy]) -> None:
        """In order: a launch ends before a copy that touches a page which an earlier one of it touches, and writes."""
        together: list[PageCopy] = []
        for copy in copies:
            clash = any(copy.source == each.destination or copy.destination in each[:2] for each in together)
            if clash or len(together) == _COPIES_A_LAUNCH:
                self._launch(together)
                together = []
            together.append(copy)
        self._launch(together)

    def _launch(self, copies: list[PageCopy]) -> None:
        count, address = len(self.addresses), self._table_address
        self._table[: 2 * count].view(np.uint64)[:] = self.addresses
        self._table[2 * count : 3 * count] = self._token_bytes
        self._table[3 * count :][: 3 * len(copies)] = (np.array(copies) + np.array([1, 1, 0])).ravel()
        self._device.upload(address, self._table)
        call = Copy(address, address + 8 * count, address + 12 * count, count, len(copies), self._page_size)
        self._kernels.launch(call, self._device.stream)
        self._device.synchronize()  # the table is about to be written again
