import pytest

from benchmarks.gpu.devices import Host
from tests.kernels.host import host_library


@pytest.fixture(scope="session")
def host():
    return Host(host_library())
