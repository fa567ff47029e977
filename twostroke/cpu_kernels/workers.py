"""Runs a session's batches side by side, each on one thread.

Threads that share a batch pass its rows between their caches at every node, and wait for each other there.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import onnxruntime as ort

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    def __init__(self, library: str, count: int) -> None:
        self.count = count
        self._work_alone = ctypes.CDLL(library).twostroke_work_alone

    @classmethod
    def of(cls, session: ort.InferenceSession) -> "Workers | None":
        """None if the session has one thread, or none of the kernels."""
        options = session.get_session_options()
        try:
            library = options.get_session_config_entry("twostroke.library")
        except RuntimeError:
            return None
        return cls(library, options.intra_op_num_threads) if options.intra_op_num_threads > 1 else None

    def map(self, run: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """In order. Only a few are started ahead, so that results never pile up."""
        started: deque[Future[Result]] = deque()
        pool = ThreadPoolExecutor(self.count, "twostroke-batch", self._work_alone)
        try:
            for item in items:
                started.append(_start(pool, run, item))
                if len(started) > 2 * self.count:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _start(pool: ThreadPoolExecutor, run: Callable[[Item], Result], item: Item) -> Future[Result]:
    try:
        return pool.submit(run, item)
    except RuntimeError:  # a pool takes no work once the main thread has ended, though other threads go on
        finished = Future[Result]()
        finished.set_result(run(item))
        return finished
