"""Serves from this process, on uvicorn."""

import logging
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from twostroke.errors import TwostrokeError
from twostroke.server.app import create_app
from twostroke.server.errors import log
from twostroke.server.exchange import Service
from twostroke.server.greeting import greeting
from twostroke.server.models import loaded_models
from twostroke.server.settings import Settings


def serve(settings: Settings) -> None:
    """Returns after SIGTERM, once the requests that had arrived have ended."""
    with bind(settings) as listener, loaded_models(settings) as models:
        run(http_server(Service(models, settings)), listener, settings)


def run(server: uvicorn.Server, listener: socket.socket, settings: Settings) -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    # uvicorn raises the signal again once it has finished, and by default that would kill the process.
    signal.signal(signal.SIGTERM, server.handle_exit)
    listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    print(greeting(settings, host, port), file=sys.stderr, flush=True)
    server.run([listener])


def bind(settings: Settings) -> socket.socket:
    """Takes the port, and refuses connections until it listens."""
    family, address = settings.address()
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Closing a connection waits until its client has taken what was sent. The kernel ends one that takes nothing.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * settings.client_seconds))
    try:
        listener.bind((address, settings.port))
    except OSError as error:
        listener.close()
        raise TwostrokeError(
            f"cannot listen on {settings.host}, port {settings.port}: {error.strerror}. Change --host or --port."
        ) from error
    return listener


def http_server(service: Service) -> uvicorn.Server:
    return uvicorn_server(create_app(service))


def uvicorn_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="h11",  # httptools takes headers of any size, and loses the body of a request that offers an upgrade
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # a query string could hold a prompt
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than clients and proxies keep a connection, so that they close it first
    )
    return uvicorn.Server(config)
