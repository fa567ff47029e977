"""Which pages of the KV cache are in use, and by how many sequences."""

import heapq


class PageAllocator:
    """Hands out the lowest free page, so that a backend can grow its memory with the load."""

    def __init__(self, page_count: int, page_size: int) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self._holders: list[int] = []  # for each page that was ever handed out
        self._free: list[int] = []  # a heap

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self) -> int:
        assert self.used < self.page_count, "the scheduler reserves pages before it allocates them"
        if not self._free:
            self._free.append(len(self._holders))
            self._holders.append(0)
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        return page

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1

    def release(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._free, page)
