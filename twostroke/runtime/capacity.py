"""Divides a backend's memory between the three kinds of state: pages, a window's pages, and slots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from twostroke.bundle.manifest import StateTensor
from twostroke.errors import TwostrokeError
from twostroke.runtime.batch import Capacity, Limits
from twostroke.runtime.pages import pages_for


@dataclass(frozen=True)
class Budget:
    size: int  # bytes
    remedy: str  # what to do if they are too few


def most_slots(max_batch: int) -> int:
    """A step reads one slot of a sequence and writes another, and an early launch a third. The rest are snapshots."""
    return 3 * max_batch + 8


def pages_of_a_window(window: int, page_size: int) -> int:
    """Beside its window, a sequence may have a part of a page at each end, a page being copied, and its next one."""
    return pages_for(window, page_size) + 4


def least_window_pages(window: int, page_size: int, limits: Limits) -> int:
    return limits.max_batch * pages_of_a_window(window, page_size) + pages_for(limits.step_tokens, page_size)


def plan_capacity(
    state: Sequence[StateTensor],
    entry_bytes: Callable[[StateTensor], int],
    limits: Limits,
    page_size: int,
    budget: Budget | None,
    most_pages: int | None = None,
) -> Capacity:
    pages = most_pages or limits.max_batch * pages_for(limits.max_length, page_size)
    paged = [tensor for tensor in state if tensor.kind == "paged"]
    page_bytes = page_size * sum(map(entry_bytes, paged))
    window_bytes = page_size * sum(entry_bytes(tensor) for tensor in paged if tensor.window)
    slot_bytes = sum(entry_bytes(tensor) for tensor in state if tensor.kind == "slot")
    slots = most_slots(limits.max_batch) if slot_bytes else 0
    room = pages * page_bytes
    if budget:
        slots = min(slots, _affordable_slots(slot_bytes, page_bytes, pages, budget))
        room = budget.size - slots * slot_bytes
    whole_pages = min(pages, room // page_bytes) if page_bytes else pages

    window = max((tensor.window or 0 for tensor in paged), default=0)
    needed = least_window_pages(window, page_size, limits)
    if not window or needed >= whole_pages:  # a pool of their own would save nothing
        return Capacity(page_size, whole_pages, slots=slots)
    window_pages = min(2 * needed, whole_pages)  # half of them keep the ends of earlier prompts
    if page_bytes > window_bytes:
        pages = min(pages, (room - window_pages * window_bytes) // (page_bytes - window_bytes))
    return Capacity(page_size, pages, window, window_pages, slots)


def without_working_rows(capacity: Capacity, max_batch: int) -> Capacity:
    """For a backend that also holds a state of zeros, and a copy of each running sequence's."""
    states = capacity.slots - 1
    slots = max(states - max_batch, (2 * states + 1) // 3)  # a sequence takes two slots and one copy
    if slots < 2:
        raise TwostrokeError("the cache needs room for four recurrent states, to run one sequence. Raise cache_bytes.")
    return replace(capacity, slots=slots)


def _affordable_slots(slot_bytes: int, page_bytes: int, pages: int, budget: Budget) -> int:
    """States get half of the budget, and whatever of the other half the pages do not want."""
    least = 2 * slot_bytes + page_bytes
    if least > budget.size:
        reason = "one sequence's recurrent states" if slot_bytes else "one page"
        raise TwostrokeError(
            f"the cache needs at least {least:,} bytes, for {reason}, "
            f"and may have {max(budget.size, 0):,}. {budget.remedy}"
        )
    if not slot_bytes:
        return 0
    share = max((budget.size - page_bytes) // 2, budget.size - pages * page_bytes)
    return max(share // slot_bytes, 2)
