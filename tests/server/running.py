"""Real servers on loopback: in a thread of this process, or as the command."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from twostroke.server import local
from twostroke.server.exchange import Service
from twostroke.server.models import loaded_models
from twostroke.server.settings import Settings

HELLO = [{"role": "user", "content": "the quick brown fox"}]


class Clients:
    def __init__(self, port, key=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        self.client = self.client_with(key or "none")

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        # Strict validation holds every answer to the package's own types.
        settings = {"max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, http_client=direct, **settings)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def send_only(self, route, body):
        """A connection that has sent a request, and reads nothing unless the test does."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        if "authorization" in self.http.headers:
            head += f"Authorization: {self.http.headers['authorization']}\r\n"
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection


@contextmanager
def serving(*bundles, load_options=None, **more):
    options = {"threads": 1, **(load_options or {})}
    settings = Settings(bundles=tuple(map(str, bundles)), port=0, load_options=options, **more)
    with local.bind(settings) as listener, loaded_models(settings) as models:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a client that does not read shows soon
        listener.listen()
        clients = Clients(listener.getsockname()[1], next(iter(settings.api_keys), None))
        clients.service = Service(models, settings)
        clients.models = models.by_name
        server = local.http_server(clients.service)
        clients.connections = server.server_state.connections
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield clients
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def command(log, *arguments, key=None, env=None, python=sys.executable):
    """Yields clients, with the `process`. It writes to the file `log`."""
    with log.open("w") as output:
        argv = [python, "-m", "twostroke", "serve", *map(str, arguments), "--port", "0"]
        process = subprocess.Popen(argv, stdout=output, stderr=output, env=os.environ | (env or {}), cwd=log.parent)
    try:
        eventually(lambda: "curl" in log.read_text() or process.poll() is not None, seconds=180)
        assert process.poll() is None, log.read_text()
        clients = Clients(int(re.search(r"127\.0\.0\.1:(\d+)/v1", log.read_text())[1]), key)
        clients.process = process
        yield clients
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


@contextmanager
def held(model):
    """The model takes no step until the block ends, or until the test releases the semaphore that this yields."""
    backend = model._engine.core.backend
    steps = threading.Semaphore(0)
    is_over = threading.Event()

    def run(*arguments, run=backend.run):
        while not is_over.is_set() and not steps.acquire(timeout=0.01):
            pass
        return run(*arguments)

    backend.run = run
    try:
        yield steps
    finally:
        is_over.set()
        del backend.run
