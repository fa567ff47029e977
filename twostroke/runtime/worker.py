"""The thread that owns a core. Everyone else sends it messages."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime.core import Core
from twostroke.runtime.events import Ready, Reply
from twostroke.runtime.requests.base import Request
from twostroke.runtime.scheduler import Scheduler


class Add(NamedTuple):
    requests: Sequence[Request]


class Abort(NamedTuple):
    requests: Sequence[Request]


class AbortAll(NamedTuple):
    post: Callable[[Reply], object]


class Drive(NamedTuple):
    request: Request
    change: Callable[[Scheduler], None]


class Close(NamedTuple):
    post: Callable[[Reply], object]


Message = Add | Abort | AbortAll | Drive | Close


class Worker(threading.Thread):
    """Signals reach only the main thread, so Ctrl-C never interrupts a step."""

    def __init__(self, core: Core) -> None:
        super().__init__(name="twostroke", daemon=True)
        self.inbox: SimpleQueue[Message] = SimpleQueue()  # its `put` is safe in a finalizer and in a signal handler
        self.awaited: Worker | None = None  # the worker of another model, while this one waits for it
        self._core = core
        self._closes: list[Close] = []
        self._has_ended = False

    def send(self, message: Message) -> None:
        self.inbox.put(message)
        if self._has_ended:  # otherwise the worker is sure to see it
            self._refuse_inbox()

    def run(self) -> None:
        cause = None
        try:
            while not self._closes:
                self._turn()
        except BaseException as error:  # nobody may be left waiting
            cause = error
        try:
            for request in self._core.requests.values():
                request.post(_closed(cause))
            self._core.requests.clear()
            self._core.backend.close()
        finally:
            self._has_ended = True
            for message in self._closes:
                message.post(Ready())
            self._refuse_inbox()

    def _turn(self) -> None:
        if self._core.is_idle:
            self._obey(self.inbox.get())
        for _ in range(self.inbox.qsize()):
            self._obey(self.inbox.get())
        _post(self._core.take_replies())
        if not self._closes:
            _post(self._core.step())

    def _obey(self, message: Message) -> None:
        match message:
            case Add(requests):
                for request in requests:
                    self._core.add(request)
            case Abort(requests):
                for request in requests:
                    self._core.abort(request, RequestError("the request was cancelled."))
            case AbortAll(post):
                self._obey(Abort(list(self._core.requests.values())))
                post(Ready())
            case Drive(request, change):
                self._core.drive(request, change)
            case Close():
                self._closes.append(message)

    def _refuse_inbox(self) -> None:
        with suppress(Empty):
            while True:
                match self.inbox.get_nowait():
                    case Add([request, *_]) | Drive(request):
                        request.post(_closed(None))
                    case Close(post) | AbortAll(post):
                        post(Ready())


def _post(replies: list[tuple[Request, Reply]]) -> None:
    for request, reply in replies:
        request.post(reply)


def _closed(cause: BaseException | None) -> TwostrokeError:
    reason = cause if isinstance(cause, TwostrokeError) else "the model is closed. Load it again."
    error = TwostrokeError(str(reason))
    error.__cause__ = cause
    return error
