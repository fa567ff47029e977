"""Starts a private Ray cluster on this machine, or joins one that is running."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray.exceptions import RayError

from twostroke.errors import TwostrokeError, summary


@contextmanager
def without_api_server() -> Iterator[None]:
    """With the dashboard and usage reports both off, a head node still starts the process that would run them, and it
    asks the cloud metadata addresses which cloud this is. Ray has no setting against that, and Serve does not need it.
    """
    with patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def own_cluster(cores: int) -> Iterator[None]:
    """It is private only after `prepare_environment`."""
    try:
        with without_api_server():
            _init("local", num_cpus=cores, include_dashboard=False)
        yield
    finally:
        ray.shutdown()


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    # "local" would start a cluster that is open to the network, and Ray Client cannot stream.
    if address in ("", "local") or "://" in address:
        raise TwostrokeError("--ray-address is HOST:PORT or auto. Run this on one of the cluster's nodes.")
    try:
        try:
            _init(address)
        except (ConnectionError, ValueError, RayError) as error:
            raise TwostrokeError(
                f"cannot join the Ray cluster at {address}: {summary(error)}. Run this on one of its nodes, "
                "with the cluster's RAY_AUTH_MODE and token."
            ) from error
        yield
    finally:
        ray.shutdown()


def _init(address: str, **options: Any) -> None:
    # Ray stores and shows each driver's command line, and ours may hold --api-key.
    with patch("ray._private.utils.get_entrypoint_name", return_value="twostroke serve"):
        ray.init(address, logging_level=logging.WARNING, **options)
