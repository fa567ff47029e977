"""Which pages of the KV cache are in use, and what they hold, so that a later prompt can start from them."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class _Content:
    """The tokens whose keys and values a page holds. They are valid only after those of its parent."""

    page: int
    parent: "_Content | None"
    tokens: list[int] = field(default_factory=list)
    children: dict["_Content", None] = field(default_factory=dict)


class Scope:
    """Sequences reuse each other's pages only within one scope."""

    def __init__(self) -> None:
        self.root = _Content(-1, None)


class PageAllocator:
    """A page is held, idle or free. An idle page keeps its content until no free one is left."""

    def __init__(self, page_count: int, page_size: int, reuse: bool = True) -> None:
        self.page_count = page_count
        self.page_size = page_size
        self._holders: list[int] = []  # for each page that was ever handed out
        self._free: list[int] = []  # a heap: the lowest goes first, so that a backend's memory grows with the load
        self._idle: dict[int, None] = {}  # the least recently used first
        self._common = Scope() if reuse else None  # for the sequences that have none of their own
        self._contents: dict[int, _Content] = {}

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free) - len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self) -> int:
        assert self.used < self.page_count, "the scheduler reserves pages before it allocates them"
        if self._free:
            page = heapq.heappop(self._free)
        elif len(self._holders) < self.page_count:
            page = len(self._holders)
            self._holders.append(0)
        else:
            del self._idle[page := next(iter(self._idle))]
            self.cut(page, 0)
        self._holders[page] = 1
        return page

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int], keep: bool = True) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if keep and page in self._contents:
                self._idle[page] = None
            else:
                self.cut(page, 0)
                heapq.heappush(self._free, page)

    def record(self, pages: Sequence[int], token_ids: list[int], start: int, stop: int, scope: Scope | None) -> None:
        """Notes that a sequence's tokens from `start` to `stop` have been written to its pages."""
        scope = scope or self._common
        if scope is None:
            return
        for index in range(start // self.page_size, self.pages_for(stop)):
            if (content := self._contents.get(pages[index])) is None:
                parent = self._contents[pages[index - 1]] if index else scope.root
                content = self._contents[pages[index]] = _Content(pages[index], parent)
                parent.children[content] = None
            first = index * self.page_size
            content.tokens += token_ids[first + len(content.tokens) : min(stop, first + self.page_size)]

    def recorded(self, page: int) -> int:
        return len(self._contents[page].tokens) if page in self._contents else 0

    def cut(self, page: int, tokens: int) -> None:
        """Forgets all but the page's first tokens, and with them whatever followed the page."""
        if tokens < self.recorded(page):
            content = self._contents[page]
            del content.tokens[tokens:]
            content.children.clear()
            if not tokens and content.parent:
                content.parent.children.pop(content, None)
                content.parent = None
                del self._contents[page]

    def forget_idle(self) -> None:
        idle = list(self._idle)
        self.share(idle)
        self.release(idle, keep=False)

    def longest_prefix(self, token_ids: list[int], scope: Scope | None) -> tuple[list[int], int]:
        """The pages that hold the most of these tokens' start, and how many tokens that is."""
        scope = scope or self._common
        if scope is None:
            return [], 0
        best, length, start, level = scope.root, 0, 0, [scope.root]
        while level:
            wanted, whole = token_ids[start : start + self.page_size], []
            for content in (child for parent in level for child in parent.children):
                matched = common_length(content.tokens, wanted)
                if matched and start + matched > length:
                    best, length = content, start + matched
                if matched == self.page_size:
                    whole.append(content)
            start, level = start + self.page_size, whole
        pages = []
        while best.parent:
            pages.append(best.page)
            best = best.parent
        return pages[::-1], length


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
