"""Which pages of the KV cache are in use, and what they hold, so that a later prompt can start from them."""

import hashlib
import heapq
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from twostroke.text.prefixes import common_length

Key = bytes  # a hash of a salt and of all the tokens up to the end of a page
ALWAYS_KEPT = 4096  # tokens of idle pages, if there is room
_MOST_COMPARED = 64  # pages that might hold the start of a prompt's last page


def pages_for(tokens: int, page_size: int) -> int:
    return (tokens + page_size - 1) // page_size


@dataclass
class _Content:
    """The tokens whose keys and values a page holds."""

    previous: Key  # of what they follow
    tokens: list[int] = field(default_factory=list)
    key: Key | None = None  # once the page is full


class PageAllocator:
    """A page is held, idle or free. An idle page keeps its content until another is needed."""

    def __init__(self, page_count: int, page_size: int, keeps_idle_pages: bool = True) -> None:
        self.page_count = page_count
        self.usable = page_count  # fewer, while the backend lacks memory for the rest
        self.page_size = page_size
        self._worth_touching = page_count if keeps_idle_pages else self.pages_for(ALWAYS_KEPT)
        self._holders: list[int] = []  # for each page that was ever handed out
        self._free: list[int] = []  # a heap: the lowest goes first, so that a backend's memory grows with the load
        self._idle: dict[int, None] = {}  # the least recently used first
        self._contents: dict[int, _Content] = {}
        self._by_key = _Index()
        self._by_previous = _Index()

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free) - len(self._idle)

    @property
    def available(self) -> int:
        return self.usable - self.used

    @property
    def touched(self) -> int:
        """No page from this one on has been handed out."""
        return len(self._holders)

    def pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self.page_size)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def expect(self, pages: int) -> None:
        """From now on it keeps idle pages until it has touched this many."""
        self._worth_touching = max(self._worth_touching, pages)

    def allocate(self) -> int:
        assert self.available, "the scheduler makes room before it allocates"
        if self._free:
            page = heapq.heappop(self._free)
        elif not self._idle or len(self._holders) < min(self._worth_touching, self.usable):
            page = len(self._holders)
            self._holders.append(0)
        else:
            page = next(iter(self._idle))
            del self._idle[page]
            self.cut(page, 0)
        self._holders[page] = 1
        return page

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

    def record(self, pages: Sequence[int], token_ids: list[int], start: int, stop: int, salt: bytes) -> None:
        """Notes that a sequence's tokens from `start` to `stop` have been written to its pages."""
        for index in range(start // self.page_size, self.pages_for(stop)):
            page = pages[index]
            if page not in self._contents:
                previous = self._contents[pages[index - 1]].key if index else _first_key(salt)
                assert previous is not None
                self._contents[page] = _Content(previous)
                self._by_previous.add(previous, page)
            content = self._contents[page]
            first = index * self.page_size
            content.tokens += token_ids[first + len(content.tokens) : min(stop, first + self.page_size)]
            if len(content.tokens) == self.page_size:
                content.key = _next_key(content.previous, content.tokens)
                self._by_key.add(content.key, page)

    def recorded(self, page: int) -> int:
        return len(self._contents[page].tokens) if page in self._contents else 0

    def cut(self, page: int, tokens: int) -> None:
        """Forgets all but the page's first tokens."""
        if tokens >= self.recorded(page):
            return
        content = self._contents[page]
        del content.tokens[tokens:]
        if content.key is not None:
            self._by_key.remove(content.key, page)
            content.key = None
        if not tokens:
            self._by_previous.remove(content.previous, page)
            del self._contents[page]

    def shrink(self, usable: int) -> None:
        """Gives up the pages from this one on, which must be free."""
        assert sum(page >= usable for page in self._free) == self.touched - usable
        self.usable = usable
        del self._holders[usable:]
        self._free = sorted(page for page in self._free if page < usable)

    def forget_idle(self) -> None:
        idle = list(self._idle)
        self.share(idle)
        self.release(idle, keep=False)

    def longest_prefix(self, token_ids: list[int], salt: bytes) -> tuple[list[int], int]:
        """The pages that hold the most of these tokens' start under this salt, and how many tokens that is."""
        pages: list[int] = []
        key = _first_key(salt)
        while True:
            length = len(pages) * self.page_size
            wanted = token_ids[length : length + self.page_size]
            following = _next_key(key, wanted)
            found = self._by_key.newest(following)
            if not found:
                break
            pages.append(max(found, key=self.holders))
            key = following
        matches = {page: common_length(self._contents[page].tokens, wanted) for page in self._by_previous.newest(key)}
        if not any(matches.values()):
            return pages, length
        last = max(matches, key=matches.__getitem__)
        return [*pages, last], length + matches[last]


class _Index:
    """Pages by a key that several may have."""

    def __init__(self) -> None:
        self._pages: dict[Key, dict[int, None]] = {}

    def add(self, key: Key, page: int) -> None:
        self._pages.setdefault(key, {})[page] = None

    def remove(self, key: Key, page: int) -> None:
        del self._pages[key][page]
        if not self._pages[key]:
            del self._pages[key]

    def newest(self, key: Key) -> list[int]:
        return list(islice(reversed(self._pages.get(key, {})), _MOST_COMPARED))


def _first_key(salt: bytes) -> Key:
    return hashlib.blake2b(salt, digest_size=16, person=b"salt").digest()


def _next_key(previous: Key, tokens: list[int]) -> Key:
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()
