"""Says what long work is doing, on standard error."""

import sys
import time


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
