"""The application builder that a Serve config names. There the gateway is a deployment too, behind Serve's proxy."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from twostroke.errors import TwostrokeError
from twostroke.server.ray.deployment import DRAIN_SECONDS, LOGGING, bind_replicas
from twostroke.server.ray.gateway import create_gateway
from twostroke.server.ray.sizing import Replicas
from twostroke.server.settings import KEY_VARIABLE, Settings, environment_keys

Count = Annotated[int, msgspec.Meta(ge=1)]


class _LoadOptions(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    backend: str | None = None
    device: str | None = None
    engines: str | None = None
    threads: Count | None = None
    max_batch: Count | None = None
    max_length: Count | None = None
    cache_bytes: Count | None = None
    prefix_reuse: bool = True


class _Arguments(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    bundles: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    replicas: int | str = 1
    load: _LoadOptions = msgspec.field(default_factory=_LoadOptions)
    allow_keyless: bool = False
    allowed_hosts: tuple[str, ...] = ()
    max_queue: int = Settings.max_queue
    max_body_bytes: int = Settings.max_body_bytes


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        keys = environment_keys()
        # Serve's proxy may listen anywhere, and can be changed without us, so loopback is never assumed.
        if not keys and not settings.allow_keyless:
            raise TwostrokeError(
                f"this node has no {KEY_VARIABLE}. Set it where Ray starts on every node, "
                "or give allow_keyless: true to let anyone in."
            )
        self._gateway = create_gateway(replicas, replace(settings, api_keys=tuple(keys)))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._gateway


def build(args: dict[str, Any]) -> serve.Application:
    try:
        arguments = msgspec.convert(args, _Arguments)
    except msgspec.ValidationError as error:
        raise TwostrokeError(
            f"the Serve config's args are not valid: {error}. They are {', '.join(_Arguments.__struct_fields__)}; "
            f"keys go in each node's {KEY_VARIABLE}."
        ) from None
    settings = Settings(
        bundles=arguments.bundles,
        load_options=msgspec.structs.asdict(arguments.load),
        allow_keyless=arguments.allow_keyless,
        allowed_hosts=arguments.allowed_hosts,
        max_queue=arguments.max_queue,
        max_body_bytes=arguments.max_body_bytes,
    )
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=settings.max_queue + 100,  # so that a request past our limit gets in, to be told 429
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=LOGGING,
    )
    replicas = bind_replicas(settings, Replicas.parse(arguments.replicas))
    application: serve.Application = gateway.bind(replicas, settings)
    return application
