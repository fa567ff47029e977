"""`twostroke serve --replicas`: the gateway runs in this process, on uvicorn, so Serve needs no HTTP proxy."""

import logging
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve as ray_serve
from ray.serve.handle import DeploymentHandle

from twostroke.deploy import check_counts
from twostroke.errors import TwostrokeError, summary
from twostroke.runtime.cores import usable_cores
from twostroke.server import local
from twostroke.server.ray.cluster import joined_cluster, own_cluster
from twostroke.server.ray.deployment import LOGGING, bind_replicas, needs_gpu, replica_resources
from twostroke.server.ray.gateway import create_gateway
from twostroke.server.ray.sizing import Replicas
from twostroke.server.settings import Settings


def serve(settings: Settings, replicas: Replicas, address: str | None) -> None:
    """Returns after SIGTERM, once the requests that had arrived have ended and the replicas are gone."""
    with local.bind(settings) as listener:
        _check_options(settings)
        threads = settings.load_options.get("threads") or 1
        # With more replicas than cores they take turns, where Ray would leave some waiting for ever.
        cores = max(usable_cores(), replicas.most * threads)
        with own_cluster(cores) if address is None else joined_cluster(address):
            _check_room(settings, replicas, can_grow=address is not None)
            with _deployed(bind_replicas(settings, replicas), is_shared=address is not None) as handle:
                local.run(local.uvicorn_server(create_gateway(handle, settings)), listener, settings)


def _check_options(settings: Settings) -> None:
    """Names a mistake before Ray starts."""
    needs_gpu(settings)
    counts = ("threads", "max_batch", "max_length", "cache_bytes")
    check_counts(**{name: settings.load_options.get(name) for name in counts})


def _check_room(settings: Settings, replicas: Replicas, can_grow: bool) -> None:
    each = replica_resources(settings, replicas)
    free = ray.available_resources() if can_grow else ray.cluster_resources()
    for kind, count in ("GPU", each["num_gpus"]), ("CPU", each["num_cpus"]):
        needed = count * replicas.least
        if needed > free.get(kind, 0):
            shortage = f"the replicas need {needed} of Ray's {kind}s, and {free.get(kind, 0):g} are free."
            if not can_grow:
                raise TwostrokeError(f"{shortage} Lower --replicas, or pass --device cpu.")
            print(f"warning: {shortage} Waiting for the cluster to have more.", file=sys.stderr, flush=True)


@contextmanager
def _deployed(application: ray_serve.Application, is_shared: bool) -> Iterator[DeploymentHandle[Any]]:
    name = f"twostroke-{secrets.token_hex(4)}"  # under a fixed name it would replace another server's replicas
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    ray_serve.start(proxy_location="Disabled", logging_config=LOGGING)  # a Serve that is running keeps its settings
    try:
        try:
            handle = ray_serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            raise TwostrokeError(f"a replica could not start: {_cause(name) or summary(error)}") from error
        yield handle
    finally:
        if is_shared:  # our own cluster takes everything with it
            _remove(name)


def _cause(name: str) -> str:
    """The last line of the replica's traceback."""
    application = ray_serve.status().applications.get(name)
    deployments = application.deployments.values() if application else []
    messages = "".join(deployment.message for deployment in deployments)
    return messages.strip().rpartition("\n")[2].removeprefix("twostroke.errors.TwostrokeError: ")


def _remove(name: str) -> None:
    ray_serve.delete(name)
    status = ray_serve.status()
    if not status.applications and not status.proxies:  # left running, Serve would deny a later config its proxies
        ray_serve.shutdown()
