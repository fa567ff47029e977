"""The callers' side of a worker: submit requests, and read their replies, from any thread or event loop."""

import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime.batch import Backend, Limits
from twostroke.runtime.core import Core
from twostroke.runtime.events import Event, Ready, Reply, Status
from twostroke.runtime.requests.base import Request
from twostroke.runtime.sequences import Group
from twostroke.runtime.worker import Abort, AbortAll, Add, Close, Message, Worker


class Engine:
    """A caller holds no lock and changes no shared state, so it may be interrupted anywhere."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.core = Core(backend, limits)
        self.capacity = backend.capacity.pages * backend.capacity.page_size  # tokens
        self._process = os.getpid()
        self._worker = Worker(self.core)
        close_when_dropped = weakref.finalize(self, _tell, self._worker, self._process, Close)
        close_when_dropped.atexit = False
        # Python must not exit in the middle of a step. The model stays open, for the exit handlers that follow.
        weakref.finalize(self, _tell, self._worker, self._process, AbortAll)
        self._worker.start()

    def check_fits(self, group: Group) -> None:
        self.core.scheduler.check_fits(group)

    def status(self) -> Status:
        """Read while the worker runs, so its figures may be a step apart."""
        scheduler = self.core.scheduler
        running = len(scheduler.running)
        return Status(
            is_alive=self._worker.is_alive(),
            running=running,
            waiting=max(len(self.core.requests) - running, 0),
            cache_used=scheduler.pages.used * scheduler.pages.page_size,
            cache_capacity=self.capacity,
        )

    def room_after(self, prompt_length: int, beams: int) -> int:
        """The most new tokens that the whole cache has room for. Beams share the prompt's whole pages."""
        pages = self.core.scheduler.pages
        shared = prompt_length // pages.page_size
        own = (pages.page_count - shared) // beams
        return (shared + own) * pages.page_size - prompt_length + 1  # the last new token takes none

    def run(self, requests: Sequence[Request]) -> None:
        """Returns once all are Ready. The first error cancels the others, and is raised."""
        replies: SimpleQueue[Reply] = SimpleQueue()
        try:
            self._submit(requests, replies.put)
            for _ in requests:
                self.receive(replies)
        except BaseException:
            self.aborter(requests)()
            raise

    def stream(self, requests: Sequence[Request]) -> Generator[Event, None, None]:
        replies: SimpleQueue[Reply] = SimpleQueue()
        try:
            self._submit(requests, replies.put)
            unfinished = len(requests)
            while unfinished:
                reply = self.receive(replies)
                if isinstance(reply, Event):
                    yield reply
                else:
                    unfinished -= 1
        finally:
            self.aborter(requests)()

    async def astream(self, requests: Sequence[Request]) -> AsyncGenerator[Event, None]:
        import asyncio  # slow to import, for a program that has no event loop

        replies: asyncio.Queue[Reply] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def post(reply: Reply) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(replies.put_nowait, reply)

        try:
            self._submit(requests, post)
            unfinished = len(requests)
            while unfinished:
                reply = _raised(await replies.get())
                if isinstance(reply, Event):
                    yield reply
                else:
                    unfinished -= 1
        finally:
            self.aborter(requests)()

    async def arun(self, requests: Sequence[Request]) -> None:
        async for _ in self.astream(requests):
            pass

    def send(self, message: Message) -> None:
        self.check_process()
        self._worker.send(message)

    def receive(self, replies: SimpleQueue[Reply]) -> Event | Ready:
        self.check_process()
        return _raised(_wait(replies, self._worker))

    def aborter(self, requests: Sequence[Request]) -> Callable[..., None]:
        """It runs no Python, so as a weak reference's callback it cannot be cut short."""
        return partial(self._worker.inbox.put, Abort(requests))

    def close(self) -> None:
        _tell(self._worker, self._process, Close)

    def _submit(self, requests: Sequence[Request], post: Callable[[Reply], object]) -> None:
        caller = object()
        for request in requests:
            self.check_fits(request.group)
            request.group.caller = caller
            request.post = post
        self.send(Add(requests))

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise TwostrokeError(
                "this model was loaded before a fork, which copies none of its threads. Load it in the child process."
            )


def _wait(replies: SimpleQueue[Reply], worker: Worker) -> Reply:
    """A worker waits for another when it runs a draft model, or a logits processor that calls a model."""
    thread = threading.current_thread()
    if not isinstance(thread, Worker):
        return replies.get()
    thread.awaited = worker
    try:
        awaited: Worker | None = worker
        while awaited is not None:
            if awaited is thread:
                return RequestError("a logits processor or a draft cannot call the model that runs it. Load another.")
            awaited = awaited.awaited
        return replies.get()
    finally:
        thread.awaited = None


def _raised(reply: Reply) -> Event | Ready:
    if isinstance(reply, BaseException):
        raise reply
    return reply


def _tell(worker: Worker, process: int, kind: type[Close | AbortAll]) -> None:
    """Waits until it is done, unless the worker itself is what asks."""
    if os.getpid() == process:
        replies: SimpleQueue[Reply] = SimpleQueue()
        worker.send(kind(replies.put))
        _wait(replies, worker)
