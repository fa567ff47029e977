"""One POST from arrival to end: its place in the queue, its body, its answer, and its client's leaving."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from twostroke.server.errors import ApiError, as_api_error, log
from twostroke.server.guard import TENANT
from twostroke.server.metrics import Metrics
from twostroke.server.models import Models
from twostroke.server.settings import Settings
from twostroke.text.values import without_nulls

Json = dict[str, Any]
Stream = AsyncGenerator[bytes, None]  # server-sent events. What it raises before the first gets a status of its own.

CLIENT_LEFT = 499  # nginx's status for it
DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    """What all requests share."""

    def __init__(self, models: Models, settings: Settings) -> None:
        self.models = models
        self.settings = settings
        self.metrics = Metrics(models)
        self.queued = 0  # places: one for each request, or for each of its sequences
        self.metrics.queue.set_function(lambda: self.queued)

    @property
    def is_healthy(self) -> bool:
        return all(served.model.status().is_alive for served in self.models.decoders)


class Call:
    """A request, as its handler sees it."""

    def __init__(self, service: Service, tenant: str) -> None:
        self.service = service
        self.tenant = tenant
        self.arrived = time.perf_counter()
        self._places = 0

    def hold(self, places: int) -> None:
        """Takes this many places of the queue, instead of those that it had."""
        most = self.service.settings.max_queue
        others = self.service.queued - self._places
        if others + places > most:
            message = f"the server's queue of {most} is full. Try again shortly."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self.service.queued = others + places
        self._places = places


Handler = Callable[[Call, Json], Awaitable[Json | Stream]]


class _Sender:
    """Knows how long a client has held up its answer. A timer around each send would cost every token more."""

    def __init__(self, send: Send, patience: float) -> None:
        self._send = send
        self._patience = patience  # seconds
        self._began: float | None = None  # the send that is under way

    async def send(self, message: Message) -> None:
        self._began = time.perf_counter()
        await self._send(message)
        self._began = None

    def seconds_left(self) -> float:
        return self._patience if self._began is None else self._began + self._patience - time.perf_counter()


class Endpoint:
    def __init__(self, route: str, handler: Handler, service: Service) -> None:
        self._route = route
        self._handler = handler
        self._service = service
        self._settings = service.settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call(self._service, scope[TENANT])
        status = CLIENT_LEFT
        try:
            call.hold(1)
            body = await self._read(Request(scope, receive))
            sender = _Sender(send, self._settings.client_seconds)
            work = self._answer(call, body, scope, receive, sender.send)
            status = await _until_the_client_leaves(work, receive, sender)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            await failure.response()(scope, receive, send)
        finally:
            call.hold(0)
            self._service.metrics.requests.labels(self._route, status).inc()
            log.info("POST %s %d %.3f s", self._route, status, time.perf_counter() - call.arrived)

    async def _read(self, request: Request) -> Json:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("the body must be JSON. Send `Content-Type: application/json`.", status=415)
        most = self._settings.max_body_bytes
        too_large = ApiError(f"the body is over the limit of {most:,} bytes. Send less at a time.", status=413)
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(self._settings.client_seconds):
                async for piece in request.stream():
                    data += piece
                    if len(data) > most:
                        raise too_large
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {self._settings.client_seconds:g} s.", status=408) from None
        try:
            body = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not a JSON object in UTF-8: {error}.") from None
        return without_nulls(body)  # null means the default

    async def _answer(self, call: Call, body: Json, scope: Scope, receive: Receive, send: Send) -> int:
        answer = await self._handler(call, body)
        if isinstance(answer, dict):
            await json_response(answer)(scope, receive, send)
            return 200
        async with aclosing(answer):
            return await _send_stream(answer, send)


def json_response(body: Json) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def event(data: Json, name: str | None = None) -> bytes:
    heading = b"" if name is None else b"event: %b\n" % name.encode()
    return b"%bdata: %b\n\n" % (heading, msgspec.json.encode(data))


async def _send_stream(stream: Stream, send: Send) -> int:
    """Returns the status that the request came to, though a stream that has begun can only say 200."""
    piece: bytes | None = await anext(stream)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    status = 200
    while piece is not None:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        try:
            piece = await anext(stream, None)
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            piece = event(failure.body())
    await send({"type": "http.response.body"})
    return status


async def _until_the_client_leaves(work: Awaitable[int], receive: Receive, sender: _Sender) -> int:
    """One that has stopped reading has left too."""
    answering = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(receive())  # after the body, all that can come is the disconnection
    try:
        while not answering.done() and not watching.done() and sender.seconds_left() > 0:
            await asyncio.wait(
                [answering, watching], timeout=sender.seconds_left(), return_when=asyncio.FIRST_COMPLETED
            )
    finally:
        watching.cancel()
        answering.cancel()
    with suppress(asyncio.CancelledError):
        return await answering
    return CLIENT_LEFT
