"""The variables that Ray reads when it is imported, and that its processes inherit."""

import os
import secrets

from twostroke.server.settings import KEY_VARIABLE


def prepare_environment(is_own_cluster: bool) -> None:
    """Call it before Ray is imported."""
    os.environ.pop(KEY_VARIABLE, None)  # only the gateway needs the keys, and it has read them
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not is_own_cluster:
        return
    # Despite its name, this holds on Linux too: the node takes 127.0.0.1 as its address, and listens only there.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Even so, each replica has one gRPC port on every interface. The token also keeps out this machine's other users.
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ.setdefault("RAY_worker_niceness", "0")  # by default, replicas would yield to every other program
    # These would open HTTP ports that the token does not guard.
    os.environ["RAY_SERVE_ENABLE_HA_PROXY"] = "0"
    os.environ["RAY_SERVE_ENABLE_DIRECT_INGRESS"] = "0"
