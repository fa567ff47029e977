"""What Prometheus reads."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from twostroke.runtime.events import Status
from twostroke.runtime.model import Model
from twostroke.server.models import Models

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_STATUS: dict[str, tuple[str, Callable[[Status], float]]] = {
    "sequences_running": ("Sequences in the batch", lambda status: status.running),
    "sequences_waiting": ("Sequences that wait for a seat or for cache", lambda status: status.waiting),
    "kv_cache_used_tokens": ("Tokens' worth of KV cache that running sequences hold", lambda status: status.cache_used),
    "kv_cache_usage_ratio": ("That, as a share of the cache", lambda status: status.cache_used / status.cache_capacity),
}


class Metrics:
    def __init__(self, models: Models) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="twostroke", registry=self.registry)
        gauge = partial(Gauge, namespace="twostroke", registry=self.registry)
        histogram = partial(Histogram, namespace="twostroke", registry=self.registry, buckets=_SECONDS)
        self.requests = counter("requests", "Requests that have ended; 499 if the client left", ["route", "status"])
        self.queue = gauge("queue_size", "Places of max_queue that are taken")
        self.tokens = counter("tokens", "Prompt, cached and completion tokens", ["model", "kind"])
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival", ["model"])
        self.between_tokens = histogram("time_between_tokens_seconds", "Within one sequence", ["model"])
        for name, (meaning, read) in _STATUS.items():
            by_model = gauge(name, meaning, ["model"])
            for served in models.decoders:
                by_model.labels(served.name).set_function(partial(_figure, read, served.model))


def _figure(read: Callable[[Status], float], model: Model) -> float:
    return read(model.status())
