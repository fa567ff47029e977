"""One copy of the one-machine application, which takes its requests from a Ray handle instead of a socket."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import NamedTuple

from prometheus_client import Metric
from ray import serve
from starlette.datastructures import Headers
from starlette.types import Message

from twostroke.errors import TwostrokeError
from twostroke.server.app import create_app
from twostroke.server.exchange import Service
from twostroke.server.guard import TENANT
from twostroke.server.models import loaded_models
from twostroke.server.settings import Settings


class Part(NamedTuple):
    """Of an answer."""

    status: int
    is_stream: bool
    data: bytes
    is_last: bool


class Replica:
    def __init__(self, settings: Settings) -> None:
        self._resources = ExitStack()
        self._service = Service(self._resources.enter_context(loaded_models(settings)), settings)
        self._app = create_app(self._service)

    async def answer(self, method: str, path: str, tenant: str, body: bytes) -> AsyncIterator[Part]:
        """Ray cancels this when the gateway's client leaves."""
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": headers}
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        sent: asyncio.Queue[Message] = asyncio.Queue()
        running = asyncio.ensure_future(self._app(scope | {TENANT: tenant}, received.get, sent.put))
        running.add_done_callback(lambda _: sent.put_nowait({}))  # so that one that raises is not waited for
        try:
            start = await sent.get()
            is_stream = Headers(raw=start["headers"])["content-type"].startswith("text/event-stream")
            is_last = False
            while not is_last:
                # Each part costs Ray a call, so it takes all that is ready.
                messages = [await sent.get()]
                while not sent.empty():
                    messages.append(sent.get_nowait())
                is_last = not messages[-1].get("more_body")
                if is_last:
                    await running
                yield Part(start["status"], is_stream, b"".join(each.get("body", b"") for each in messages), is_last)
        finally:
            received.put_nowait({"type": "http.disconnect"})

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, list(self._service.metrics.registry.collect())

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self._service.is_healthy:
            raise TwostrokeError("a model's engine has died.")

    def __del__(self) -> None:
        """Ray calls this once the replica's requests have ended."""
        self._resources.close()
