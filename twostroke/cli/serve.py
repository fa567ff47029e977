"""`twostroke serve`."""

import argparse

from twostroke.errors import needs_extra
from twostroke.server.ray.environment import prepare_environment
from twostroke.server.ray.sizing import Replicas
from twostroke.server.settings import KEY_VARIABLE, Settings, environment_keys

_LOAD_OPTIONS = ("backend", "device", "engines", "threads", "max_batch", "max_length", "cache_bytes", "prefix_reuse")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default=Settings.host, help="default: %(default)s; any other needs a key")
    parser.add_argument("--port", type=int, default=Settings.port, help="default: %(default)s; 0 for any free one")
    parser.add_argument(
        "--api-key", action="append", metavar="KEY", help=f"may be repeated; or set {KEY_VARIABLE}, with commas between"
    )
    parser.add_argument("--allow-keyless", action="store_true", help="let anyone who can reach --host use it")
    parser.add_argument(
        "--allowed-host",
        action="append",
        metavar="NAME",
        help="a name that a keyless server answers to; may be repeated",
    )
    for flag, default, text in (
        ("--max-queue", Settings.max_queue, "sequences that run or wait, past which a request gets 429"),
        ("--max-body-bytes", Settings.max_body_bytes, "past which a request gets 413"),
    ):
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{text}; default: %(default)s")
    parser.add_argument("--max-batch", type=int, metavar="N", help="default: 32 for a decoder, 64 for an encoder")
    parser.add_argument("--max-length", type=int, metavar="N", help="tokens in a sequence; default: the model's")
    parser.add_argument("--cache-bytes", type=int, metavar="N", help="a ceiling on each decoder's KV cache")
    parser.add_argument("--no-prefix-reuse", dest="prefix_reuse", action="store_false", help="compute every prompt")
    parser.add_argument("--replicas", metavar="N", help="run N copies on Ray Serve; a range such as 1-4 autoscales")
    parser.add_argument("--ray-address", metavar="A", help="a running Ray cluster: HOST:PORT, or auto")


def serve(arguments: argparse.Namespace) -> int:
    settings = Settings(
        bundles=tuple(arguments.bundle),
        load_options={name: getattr(arguments, name) for name in _LOAD_OPTIONS},
        host=arguments.host,
        port=arguments.port,
        api_keys=(*(arguments.api_key or []), *environment_keys()),
        allow_keyless=arguments.allow_keyless,
        allowed_hosts=tuple(arguments.allowed_host or []),
        max_queue=arguments.max_queue,
        max_body_bytes=arguments.max_body_bytes,
    )
    if arguments.replicas is None and arguments.ray_address is None:
        with needs_extra("serve"):
            from twostroke.server import local
        local.serve(settings)
    else:
        _serve_on_ray(settings, arguments.replicas, arguments.ray_address)
    return 0


def _serve_on_ray(settings: Settings, count: str | None, address: str | None) -> None:
    replicas = Replicas.parse(1 if count is None else count)
    prepare_environment(is_own_cluster=address is None)
    with needs_extra("ray"):
        from twostroke.server.ray import command
    command.serve(settings, replicas, address)
