"""The ASGI application: its routes, behind the guard."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from twostroke.server.chat import chat
from twostroke.server.completions import complete
from twostroke.server.errors import ApiError
from twostroke.server.exchange import Endpoint, Handler, Service, json_response
from twostroke.server.guard import Guard
from twostroke.server.responses import respond
from twostroke.server.retrieval import embed, predict, rerank

Page = Callable[[Request], Awaitable[Response]]  # answers a GET

HANDLERS: dict[str, Handler] = {
    "/v1/chat/completions": chat,
    "/v1/completions": complete,
    "/v1/responses": respond,
    "/v1/embeddings": embed,
    "/v1/rerank": rerank,
    "/v1/predict": predict,
}


def create_app(service: Service) -> ASGIApp:
    models = service.models

    async def cards(request: Request) -> Response:
        if "name" in request.path_params:
            return json_response(models.card(request.path_params["name"]))
        return json_response({"object": "list", "data": [models.card(name) for name in models.by_name]})

    async def health(_: Request) -> Response:
        if not service.is_healthy:
            raise ApiError("a model's engine has died. Restart the server.", status=503)
        return json_response({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return guarded_app(service, HANDLERS, cards, health, metrics)


def guarded_app(
    service: Service, handlers: Mapping[str, Handler], models: Page, health: Page, metrics: Page
) -> ASGIApp:
    routes = [Route(path, Endpoint(path, handler, service), methods=["POST"]) for path, handler in handlers.items()]
    routes += [Route("/v1/models", models), Route("/v1/models/{name:path}", models)]
    routes += [Route("/health", health), Route("/metrics", metrics)]
    app = Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse_route})
    return Guard(app, service.settings)


async def _refuse(_: Request, error: Any) -> Response:
    assert isinstance(error, ApiError)
    return error.response()


async def _refuse_route(_: Request, error: Any) -> Response:
    message = f"{error.detail}. POST to {', '.join(HANDLERS)}, or GET /v1/models, /health or /metrics."
    response = ApiError(message, status=error.status_code).response()
    response.headers.update(error.headers or {})
    return response
