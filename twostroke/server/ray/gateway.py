"""The application that clients reach: the guard and the limits, and then a replica for each request."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from twostroke.server.app import HANDLERS, guarded_app
from twostroke.server.errors import ApiError, log
from twostroke.server.exchange import Call, Json, Service, Stream, json_response
from twostroke.server.guard import TENANT
from twostroke.server.models import Models
from twostroke.server.ray.affinity import conversation_id
from twostroke.server.ray.monitor import Monitor
from twostroke.server.ray.replica import Part
from twostroke.server.settings import Settings

Parts = AsyncGenerator[Part, None]


def create_gateway(replicas: DeploymentHandle[Any], settings: Settings) -> ASGIApp:
    service = Service(Models([]), settings)
    monitor = Monitor(replicas, service.metrics.registry)

    async def models(request: Request) -> Response:
        call = Call(service, request.scope[TENANT])
        call.hold(1)
        try:
            parts = _ask(replicas, "", "GET", request.scope["path"], call.tenant, b"")
            answer = await _whole(await anext(parts), parts)
        finally:
            call.hold(0)
        return json_response(answer)

    async def health(_: Request) -> Response:
        running = await monitor.running_replicas()
        if not running:
            raise ApiError("no replica is known to be running. Ray replaces those that die.", status=503)
        return json_response({"status": "ok", "replicas": running})

    async def metrics(_: Request) -> Response:
        return Response(await monitor.metrics(), media_type=CONTENT_TYPE_LATEST)

    handlers = {path: partial(_forward, replicas, path) for path in HANDLERS}
    return guarded_app(service, handlers, models, health, metrics)


async def _forward(replicas: DeploymentHandle[Any], path: str, call: Call, body: Json) -> Json | Stream:
    try:
        data = msgspec.json.encode(body)
    except RecursionError:
        raise ApiError("the body is nested too deeply.") from None
    parts = _ask(replicas, conversation_id(call.tenant, body, path), "POST", path, call.tenant, data)
    first = await anext(parts)
    return _pieces(first, parts) if first.is_stream else await _whole(first, parts)


async def _ask(replicas: DeploymentHandle[Any], conversation: str, *request: str | bytes) -> Parts:
    """Ray's router picks the replica from the conversation, or at random where there is none."""
    response: Any = replicas.options(method_name="answer", stream=True, session_id=conversation).remote(*request)
    is_over = False
    try:
        # Ray says that its stream has ended a moment later, when a client that has all may be gone and count as 499.
        while not is_over:
            part: Part = await anext(response)
            is_over = part.is_last
            yield part
    except (RayError, RayServeException) as error:
        log.error("a replica failed a request with %s", type(error).__name__)
        raise ApiError("the replica that had this request has stopped. Send it again.", status=503) from None
    finally:
        if not is_over:
            with suppress(RayError, RayServeException):
                response.cancel()


async def _pieces(first: Part, rest: Parts) -> Stream:
    async with aclosing(rest):
        yield first.data
        async for part in rest:
            yield part.data


async def _whole(first: Part, rest: Parts) -> Json:
    data = b"".join([piece async for piece in _pieces(first, rest)])
    if first.status != 200:
        error = msgspec.json.decode(data)["error"]
        raise ApiError(error["message"], error["param"], first.status, error["code"])
    return msgspec.json.decode(data, type=dict[str, msgspec.Raw])  # the values pass through unparsed
