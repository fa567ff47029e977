import pytest

import twostroke
from tests.sentence_models import save_embedder, save_reranker
from tests.server.running import serving
from twostroke.export import export_model


@pytest.fixture(scope="session")
def tiny(exported, tmp_path_factory):
    """The tiny llama, under the name "tiny"."""
    link = tmp_path_factory.mktemp("served") / "tiny"
    link.symlink_to(exported())
    return link


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    paths = []
    for name, save in ("embedder", save_embedder), ("reranker", save_reranker):
        folder = tmp_path_factory.mktemp(name)
        paths.append(export_model(save(folder / "source"), folder / name, "cpu", progress=False))
    return paths


@pytest.fixture(scope="session")
def server(tiny):
    with serving(tiny) as clients:
        yield clients


@pytest.fixture(scope="session")
def model(tiny):
    """The Python API, which every answer must equal."""
    with twostroke.load(tiny, threads=1) as loaded:
        yield loaded
