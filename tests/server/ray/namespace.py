"""Ray runs only in namespaces of the tests' own: it can reach nothing, and its processes end with the test."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_OUTER = "TWOSTROKE_TEST_OUTER_NETWORK"


def run_inside(file, bundle, **variables):
    """Runs a file of tests, with loopback as the only interface."""
    try:
        subprocess.run([*_UNSHARE, "ip", "link", "set", "lo", "up"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"Ray is only run in a network namespace, and `unshare` and `ip` could not make one: {error}")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Ray's sockets need a short path
        (Path(folder) / "tiny").symlink_to(bundle)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
        environment |= {
            _OUTER: str(Path("/proc/self/ns/net").readlink()),
            "PYTHONPATH": str(Path(__file__).parents[3]),
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            **variables,
        }
        # The shell stays as the first process, to reap orphans. The conftest files would import torch.
        shell = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
        options = [
            "--noconftest",
            "-q",
            "-s",
            "--tb=short",
            "--disable-warnings",
            "--durations=0",
            "-p",
            "no:cacheprovider",
            f"--basetemp={folder}/pytest",
        ]
        tests = [sys.executable, "-m", "pytest", *options, str(Path(__file__).with_name(file))]
        assert subprocess.run([*_UNSHARE, *shell, *tests], env=environment, timeout=900).returncode == 0


def folder_inside():
    """Holds the bundle `tiny` and Ray's logs. Anywhere but in the namespace, it raises."""
    network = str(Path("/proc/self/ns/net").readlink())
    assert os.environ.get(_OUTER, network) != network, "run these through test_ray.py, which makes their namespace"
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    return Path(os.environ["RAY_TMPDIR"])


def files_with(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
