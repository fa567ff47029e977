"""Serving on Ray. What starts Ray is in the `inside_` files, which run in a network namespace."""

import pytest

from tests.server.ray.namespace import run_inside


def test_a_cluster_that_the_command_starts(exported):
    run_inside("inside_own_cluster.py", exported())


@pytest.mark.full
def test_a_cluster_of_two_nodes(exported):
    run_inside("inside_two_nodes.py", exported())
