import pytest

import twostroke
from tests.sentence_models import export_encoders
from tests.server.running import serving


@pytest.fixture(scope="session")
def tiny(exported, tmp_path_factory):
    """The tiny llama, under the name "tiny"."""
    link = tmp_path_factory.mktemp("served") / "tiny"
    link.symlink_to(exported())
    return link


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    return export_encoders(tmp_path_factory.mktemp("encoders"))


@pytest.fixture(scope="session")
def server(tiny):
    with serving(tiny) as clients:
        yield clients


@pytest.fixture(scope="session")
def model(tiny):
    """The Python API, which every answer must equal."""
    with twostroke.load(tiny, threads=1) as loaded:
        yield loaded
