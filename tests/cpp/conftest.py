import pytest

from tests.cpp.programs import Build


@pytest.fixture(scope="session")
def plain():
    return Build("cpp")


@pytest.fixture(scope="session")
def sanitized():
    """With AddressSanitizer and UndefinedBehaviorSanitizer."""
    return Build("cpp-sanitized")


@pytest.fixture(scope="session", params=["plain", "sanitized"])
def build(request):
    return request.getfixturevalue(request.param)
