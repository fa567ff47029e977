"""What /health and /metrics say of the replicas."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from prometheus_client import CollectorRegistry, Gauge, Metric, generate_latest
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

T = TypeVar("T")

_WAIT_SECONDS = 3.0  # well within Prometheus's own timeout
_HEALTH_SECONDS = 15.0  # for which a count of replicas is believed


class _Latest(Generic[T]):
    """The newest answer to a question that Ray may be slow to answer. It is asked once at a time, whoever waits."""

    def __init__(self, ask: Callable[[], Awaitable[T]], value: T) -> None:
        self._ask = ask
        self._value = value
        self._answered = time.monotonic()
        self._task: asyncio.Task[None] | None = None

    def age(self) -> float:
        return time.monotonic() - self._answered

    async def get(self) -> T:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._refresh())
        await asyncio.wait([self._task], timeout=_WAIT_SECONDS)
        return self._value

    async def _refresh(self) -> None:
        with suppress(RayError, RayServeException):  # the age shows it
            self._value = await self._ask()
            self._answered = time.monotonic()


class Monitor:
    def __init__(self, replicas: DeploymentHandle[Any], registry: CollectorRegistry) -> None:
        self._replicas = replicas
        self._registry = registry
        self._running = _Latest(lambda: asyncio.to_thread(self._count_running), 0)
        self._reports: _Latest[dict[str, list[Metric]]] = _Latest(self._gather, {})
        age = Gauge("twostroke_replica_metrics_age_seconds", "Since the replicas gave their figures", registry=registry)
        age.set_function(self._reports.age)

    async def running_replicas(self) -> int:
        running = await self._running.get()
        return running if self._running.age() < _HEALTH_SECONDS else 0

    async def metrics(self) -> bytes:
        reports = await self._reports.get()
        return generate_latest(_Merged({"gateway": list(self._registry.collect()), **reports}))

    def _count_running(self) -> int:
        application = serve.status().applications.get(self._replicas.app_name)
        if application is None:
            return 0
        states: dict[Any, int] = application.deployments[self._replicas.deployment_name].replica_states
        return states.get("RUNNING", 0)

    async def _gather(self) -> dict[str, list[Metric]]:
        """A replica that is full answers when one of its requests ends."""
        reports = await self._replicas.broadcast("metrics").results_async(return_exceptions=True)
        return dict(report for report in reports if not isinstance(report, BaseException))


class _Merged:
    """The metrics of several processes, told apart by the label `replica`."""

    def __init__(self, reports: dict[str, list[Metric]]) -> None:
        self._reports = reports

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, families in self._reports.items():
            for family in families:
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    whole.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        return merged.values()
