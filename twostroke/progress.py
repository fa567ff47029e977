"""Says what long work is doing, on standard error."""

import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")

_BAR = "{desc} {percentage:3.0f}% |{bar}| {remaining} left"
_BAR_DELAY = 1.0  # seconds before a bar appears, so that quick stages do not flicker
_LOG_INTERVAL = 15.0  # seconds between the lines that stand for a bar in a log
_WEIGHTS_AS_TOKENS = 20  # to read a model's weights takes as long as to multiply them by about this many tokens


def cost_of_pass(tokens: int) -> int:
    """The work of one forward pass, for a bar over passes of unequal lengths."""
    return _WEIGHTS_AS_TOKENS + tokens


def cost_of_call(inputs: Mapping[str, Any]) -> int:
    """Of an encoder's or a module's pass. The largest of its input arrays stands for the tokens."""
    return cost_of_pass(max((array.size for array in inputs.values()), default=0))


class Progress:
    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        self._start = self._last = time.monotonic()

    @property
    def silence(self) -> float:
        """Seconds since the last message."""
        return time.monotonic() - self._last

    def warn(self, message: str) -> None:
        """Always shown. Export silences Python's warnings, which are mostly the tracer's."""
        print(f"warning: {message}", file=sys.stderr, flush=True)

    def __call__(self, message: str) -> None:
        self._last = time.monotonic()
        if self._shown:
            print(f"[{self._last - self._start:4.0f} s] {message}", file=sys.stderr, flush=True)

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Callable[[float], object]]:
        """Announces a stage of `total` units of work, and gives the function to call with each amount that is done.

        A terminal shows a bar with the time left. A log gets a line with the same figures now and then.
        """
        from tqdm import tqdm  # here, so that loading a bundle does not wait for it

        self(title)
        if self._shown and sys.stderr.isatty():
            with tqdm(desc=title, total=total, bar_format=_BAR, delay=_BAR_DELAY, leave=False, smoothing=0) as bar:
                yield bar.update
            return

        began = time.monotonic()
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done
            done += amount
            if 0 < done < total and self.silence > _LOG_INTERVAL:
                left = (time.monotonic() - began) * (total - done) / done
                self(f"{title}: {done / total:.0%}, {tqdm.format_interval(left)} left")

        yield advance

    def track(self, title: str, items: Collection[Item], cost: Callable[[Item], float] | None = None) -> Iterator[Item]:
        """A stage that is a loop over `items`. Each is one unit of work, unless `cost` says otherwise."""
        costs = [cost(item) if cost else 1 for item in items]
        with self.stage(title, sum(costs)) as advance:
            for item, amount in zip(items, costs, strict=True):
                yield item
                advance(amount)


SILENT = Progress(shown=False)
