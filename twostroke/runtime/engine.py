"""The one loop: schedule, run, choose, commit."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Many
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import numpy as np

from twostroke.errors import TwostrokeError
from twostroke.runtime.batch import Backend, Batch, Limits
from twostroke.runtime.pages import PageAllocator
from twostroke.runtime.requests import Request
from twostroke.runtime.scheduler import Scheduler, Sequence, Step


class Engine:
    """Has no thread of its own. Callers take turns at stepping it, and a step advances everyone's requests."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.scheduler = Scheduler(PageAllocator(backend.page_count, backend.page_size), limits)
        self._requests: dict[Sequence, Request] = {}
        # Any thread may queue here, and so may a dropped stream's finalizer in the middle of a step.
        self._arrivals: deque[Request] = deque()
        self._departures: deque[Request] = deque()
        self._turn = threading.Condition()
        self._stepping = False
        self._closed = False

    @contextmanager
    def serving(self, requests: Many[Request]) -> Iterator[None]:
        """Queues the requests. Leaving the block cancels those that are not done."""
        for request in requests:
            self.scheduler.check_fits(request.sequence)
        self._arrivals.extend(requests)
        try:
            yield
        finally:
            self._departures.extend(requests)

    def run_until(self, request: Request, ready: Callable[[], bool] = lambda: False) -> None:
        """Steps until the request is done or `ready` holds. Raises the request's error, if it has one."""
        while True:
            with self._turn:
                self._turn.wait_for(lambda: request.done or ready() or not self._stepping)
                if request.done or ready():
                    break
                if self._closed:
                    raise TwostrokeError("the model is closed. Load it again.")
                self._stepping = True
            try:
                self._step()
            finally:
                with self._turn:
                    self._stepping = False
                    self._turn.notify_all()
        if request.error:
            raise request.error

    def close(self) -> None:
        with self._turn:
            self._closed = True
            self._turn.wait_for(lambda: not self._stepping)
            self.backend.close()

    def _step(self) -> None:
        self._take_queued()
        try:
            self._run(self.scheduler.schedule())
        except BaseException as error:
            # The cache may be half written, so nothing that holds a part of it can go on.
            for sequence in list(self.scheduler.running):
                failure = error if isinstance(error, Exception) else TwostrokeError("the step was interrupted.")
                self._requests[sequence].fail(failure)
                self._retire(sequence)
            if not isinstance(error, Exception):
                raise

    def _run(self, step: Step) -> None:
        self.backend.copy_pages(step.copies)
        batch = Batch.pack(list(step.chunks.values()))
        rows = {self._requests[each]: len(chunk.logit_indices) for each, chunk in step.chunks.items()}
        requests = [request for request in rows if rows[request]]
        choices = [choice for request in requests if (choice := request.choice())]
        if len(choices) == len(requests):
            results = [
                partial(request.accept, token)
                for request, token in zip(requests, self.backend.choose(batch, choices), strict=True)
            ]
        else:
            logits = np.split(self.backend.forward(batch), list(accumulate(rows[each] for each in requests[:-1])))
            results = [partial(request.advance, each) for request, each in zip(requests, logits, strict=True)]
        self.scheduler.commit(step)
        for request, deliver in zip(requests, results, strict=True):
            try:
                deliver()
            except TwostrokeError as error:
                request.fail(error)
            if request.done:
                self._retire(request.sequence)

    def _take_queued(self) -> None:
        # Whatever has departed by now arrived earlier, so it is among the arrivals taken below.
        departures = [self._departures.popleft() for _ in range(len(self._departures))]
        while self._arrivals:
            request = self._arrivals.popleft()
            self._requests[request.sequence] = request
            self.scheduler.add(request.sequence)
        for request in departures:
            self._retire(request.sequence)

    def _retire(self, sequence: Sequence) -> None:
        if self._requests.pop(sequence, None):
            self.scheduler.release(sequence)
