"""Says what long work is doing, on standard error."""

import sys
import time


class Progress:
    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        self._start = time.monotonic()

    def __call__(self, message: str) -> None:
        if self._shown:
            print(f"[{time.monotonic() - self._start:4.0f} s] {message}", file=sys.stderr, flush=True)
