"""The replicas as a Serve deployment: their resources, routing, autoscaling and health checks."""

import sys
from dataclasses import replace
from typing import Any

import ray
from ray import serve

from twostroke.bundle.manifest import Bundle
from twostroke.bundle.targets import TARGETS
from twostroke.errors import TwostrokeError
from twostroke.server.models import MAX_BATCH, absolute, bundles_by_name
from twostroke.server.ray.replica import Replica
from twostroke.server.ray.sizing import Replicas, share_of_cores
from twostroke.server.settings import Settings

LOGGING = {"log_level": "WARNING", "enable_access_log": False}  # Serve's access log quotes what clients send
DRAIN_SECONDS = 600  # for a replica that is being stopped to finish its requests

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_TARGET_LOAD = 0.75  # of a replica's max_batch. The rest is room for conversations to return to their own replica.


def needs_gpu(settings: Settings) -> bool:
    """This also finds a mistake in any bundle."""
    paths = bundles_by_name(settings).values()
    device = settings.load_options.get("device")
    if device not in (None, "cpu"):
        raise TwostrokeError("Ray gives each replica its GPU. Leave out the device, and set CUDA_VISIBLE_DEVICES.")
    return device is None and any(TARGETS[Bundle.open(path).manifest.target].on_gpu for path in paths)


def replica_resources(settings: Settings, replicas: Replicas) -> dict[str, int]:
    on_gpu = needs_gpu(settings)
    threads = settings.load_options.get("threads")
    if threads is None:
        if not ray.is_initialized():
            raise TwostrokeError("there is no Ray cluster yet whose cores could be shared out. Give threads.")
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        threads = share_of_cores(nodes, replicas.most, on_gpu)
    return {"num_cpus": threads, "num_gpus": int(on_gpu)}


def bind_replicas(settings: Settings, replicas: Replicas) -> serve.Application:
    resources = replica_resources(settings, replicas)
    requests = settings.load_options.get("max_batch") or MAX_BATCH  # that a replica takes at a time
    scaling: dict[str, Any] = {"num_replicas": replicas.least}
    if replicas.most > replicas.least:
        # Ray counts the requests that wait at the gateway with those that run.
        autoscaling = {
            "min_replicas": replicas.least,
            "max_replicas": replicas.most,
            "target_ongoing_requests": _TARGET_LOAD * requests,
            "upscale_delay_s": 10,
        }
        scaling = {"autoscaling_config": autoscaling}
    router = {"request_router_class": _ROUTER, "request_router_kwargs": {"num_fallback_replicas": replicas.most - 1}}
    deployment = serve.deployment(
        Replica,
        ray_actor_options=resources,
        max_ongoing_requests=requests,  # past it, the router tries the next replica
        request_router_config=router,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=LOGGING,
        **scaling,
    )
    return deployment.bind(_replica_settings(settings, resources["num_cpus"]))


def _replica_settings(settings: Settings, threads: int) -> Settings:
    """Ray stores these, so they hold no key. A replica has another working directory, so no path is relative."""
    options: dict[str, Any] = settings.load_options | {"threads": threads}
    if options.get("engines"):
        options["engines"] = absolute(options["engines"])
    return replace(
        settings,
        bundles=tuple(map(absolute, settings.bundles)),
        load_options=options,
        api_keys=(),
        max_body_bytes=sys.maxsize,  # the gateway measured what the client sent, and has encoded it again
    )
