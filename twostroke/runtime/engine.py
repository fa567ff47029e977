"""The one loop: schedule, run, choose, commit."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime.batch import Backend, Batch, Limits
from twostroke.runtime.pages import PageAllocator
from twostroke.runtime.requests.base import Request
from twostroke.runtime.scheduler import Group, Scheduler, Step

_POLL = 0.05  # seconds: a finalizer that frees a row cannot wake anyone


class Engine:
    """Has no thread of its own. Callers take turns at stepping it, and a step advances everyone's requests."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.scheduler = Scheduler(PageAllocator(backend.page_count, backend.page_size, limits.prefix_reuse), limits)
        self._requests: dict[Group, Request] = {}
        # Any thread may queue here, and so may a dropped stream's finalizer in the middle of a step.
        self._arrivals: deque[Request] = deque()
        self._departures: deque[Request] = deque()
        self._changed = threading.Condition()
        self._turn: int | None = None  # the thread that may touch the scheduler and the backend
        self._queued_for_turn = 0
        self._closed = False

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.scheduler.check_fits(request.group)
        self._arrivals.extend(requests)

    def cancel(self, requests: Sequence[Request]) -> None:
        """Frees what the requests hold: now, or if a step is running, right after it."""
        self._departures.extend(requests)
        with self._changed:
            if self._turn is None:
                with self.turn():
                    self._take_queued()

    @contextmanager
    def serving(self, requests: Sequence[Request]) -> Iterator[None]:
        self.submit(requests)
        try:
            yield
        finally:
            self.cancel(requests)

    @contextmanager
    def turn(self, unless: Callable[[], bool] | None = None) -> Iterator[bool]:
        """Waits for sole use of the scheduler and the backend. Yields False, without it, once `unless` holds."""
        me = threading.get_ident()
        with self._changed:
            if self._turn == me:
                raise RequestError("a logits processor cannot call the model that runs it. Load a second one.")
            if unless:  # a stepper, which lets the others go first: it would otherwise hardly ever let go
                self._changed.wait_for(lambda: unless() or (self._turn is None and not self._queued_for_turn))
            else:
                self._queued_for_turn += 1
                try:
                    self._changed.wait_for(lambda: self._turn is None)
                finally:
                    self._queued_for_turn -= 1
                    self._changed.notify_all()
            if taken := not (unless and unless()):
                self._turn = me
        try:
            yield taken
        finally:
            if taken:
                with self._changed:
                    self._turn = None
                    self._changed.notify_all()

    def run_until(self, request: Request, ready: Callable[[], bool] = lambda: False) -> None:
        """Steps until the request is done or `ready` holds. Raises the request's error, if it has one."""
        request.is_awaited = True
        while True:
            with self.turn(unless=lambda: request.done or ready()) as taken:
                if not taken:
                    break
                if self._closed:
                    raise TwostrokeError("the model is closed. Load it again.")
                ran = self._step()
            if not ran and not request.done:
                with self._changed:
                    self._changed.wait(_POLL)
        request.is_awaited = False
        if request.error:
            raise request.error

    def close(self) -> None:
        self._closed = True
        with self.turn():
            self.backend.close()

    def _step(self) -> bool:
        """False if there is nothing to run, because callers who drive their own loops hold all of the cache."""
        self._take_queued()
        try:
            if (step := self.scheduler.schedule()).chunks:
                self._run(step)
        except BaseException as error:
            # The cache may be half written, so nothing that holds a part of it can go on.
            failure = error if isinstance(error, Exception) else TwostrokeError("the step was interrupted.")
            for group in list(self.scheduler.running):
                self._requests[group].fail(failure)
                self._retire(group)
            self.scheduler.pages.forget_idle()
            if not isinstance(error, Exception):
                raise
            return True
        if not step.chunks:
            self._check_can_go_on()
        return bool(step.chunks)

    def _check_can_go_on(self) -> None:
        """Rows never come free if each thread that holds some is itself waiting for more."""
        stuck = {self._requests[group].thread for group in self.scheduler.waiting if self._requests[group].is_awaited}
        holders = {self._requests[group].thread for group in self.scheduler.running}
        if threading.get_ident() in holders and holders <= stuck:
            raise RequestError("this thread's open prefill holds rows that are needed. Close it, or raise max_batch.")

    def _run(self, step: Step) -> None:
        self.backend.copy_pages(step.copies)
        batch = Batch.pack([chunk for chunks in step.chunks.values() for chunk in chunks.values()])
        counts = {
            self._requests[group]: wanted
            for group, chunks in step.chunks.items()
            if (wanted := {each: len(chunk.logit_indices) for each, chunk in chunks.items() if chunk.logit_indices})
        }
        deliveries: dict[Request, Callable[[], None]] = {}
        choices = [choice for request in counts if (choice := request.choice())]
        if len(choices) == len(counts):
            for request, token in zip(counts, self.backend.choose(batch, choices), strict=True):
                deliveries[request] = partial(request.accept, token)
        else:
            logits = self.backend.forward(batch)
            for request, wanted in counts.items():
                rows = {}
                for sequence, count in wanted.items():
                    rows[sequence], logits = logits[:count], logits[count:]
                deliveries[request] = partial(request.advance, rows, self.scheduler)
        self.scheduler.commit(step)
        for request, deliver in deliveries.items():
            try:
                deliver()
            except Exception as error:  # its caller gets it, and the others go on
                request.fail(error)
            if request.done:
                self._retire(request.group)
        self._take_queued()

    def _take_queued(self) -> None:
        # Whatever has departed by now arrived earlier, so it is among the arrivals taken below.
        departures = [self._departures.popleft() for _ in range(len(self._departures))]
        while self._arrivals:
            request = self._arrivals.popleft()
            self._requests[request.group] = request
            self.scheduler.add(request.group)
        for request in departures:
            self._retire(request.group)

    def _retire(self, group: Group) -> None:
        if request := self._requests.pop(group, None):
            request.done = True
            self.scheduler.release(group)
