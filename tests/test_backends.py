"""The conformance suite: what every backend promises, through the Backend protocol alone."""

import numpy as np
import pytest

from tests.families import family
from tests.helpers import assert_close, tokens, torch_logits
from twostroke.bundle.manifest import Bundle
from twostroke.runtime.backends import open_backend
from twostroke.runtime.batch import Batch, Chunk, Limits, PageCopy

ROWS, LENGTH = 4, 160


class Driver:
    """Feeds sequences to a backend, and holds every row that comes back to torch's for the whole sequence."""

    def __init__(self, backend, model):
        self.backend, self.model = backend, model
        self.history = [[] for _ in range(ROWS)]

    def pages(self, row, length):
        return [row + ROWS * page for page in range(-(-length // self.backend.page_size))]

    def feed(self, new, wanted=slice(None)):
        chunks, expected = [], []
        for row, token_ids in new.items():
            cached, indices = len(self.history[row]), range(len(token_ids))[wanted]
            self.history[row] += token_ids
            chunks.append(Chunk(token_ids, cached, self.pages(row, len(self.history[row])), indices))
            expected.append(torch_logits(self.model, self.history[row])[cached:][wanted])
        found = self.backend.forward(Batch.pack(chunks))
        assert len(found) == sum(map(len, expected))
        if len(found):
            assert_close(found, np.concatenate(expected))

    def fork(self, source, destination):
        length, size = len(self.history[source]), self.backend.page_size
        pairs = zip(self.pages(source, length), self.pages(destination, length), strict=True)
        self.backend.copy_pages([PageCopy(*pair, min(size, length - i * size)) for i, pair in enumerate(pairs)])
        self.history[destination] = list(self.history[source])


@pytest.fixture(params=["llama", "gemma2"])
def name(request):
    return request.param


@pytest.fixture(params=[("cpu", False), ("cpu", True), ("tensorrt", True)], ids=["dense", "dense-split", "paged"])
def driver(request, exported, name):
    target, both_graphs = request.param
    bundle = Bundle.open(exported(name, target))
    backend = open_backend(bundle, "onnxruntime", Limits(ROWS, LENGTH), threads=1, both_graphs=both_graphs)
    yield Driver(backend, family(name))
    backend.close()


@pytest.mark.parametrize("sizes", [(24,), (16, 8), (23, 1), (1, 1, 22), (15, 2, 15, 1, 100)])
def test_chunks_of_any_size_give_the_same_logits(driver, sizes):
    for size in sizes:
        driver.feed({0: tokens(size)})


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (3, 1, 0)])
def test_unequal_prompts_in_any_row_order(driver, order):
    driver.feed(dict(zip(order, (tokens(1), tokens(7), tokens(40)), strict=True)))
    for step in range(3):
        driver.feed({row: tokens(1, step + row) for row in order})


def test_a_fresh_prompt_beside_shorter_cached_rows(driver):
    driver.feed({0: tokens(3), 2: tokens(2)})
    driver.feed({0: tokens(1), 1: tokens(30), 2: tokens(4)})
    driver.feed({3: tokens(1), 0: tokens(1)})
    driver.feed({row: tokens(1, row) for row in range(ROWS)})


def test_logits_come_only_for_the_rows_asked_for(driver):
    driver.feed({0: tokens(5), 1: tokens(1)}, slice(0))
    driver.feed({1: tokens(9), 0: tokens(4)}, slice(-1, None))


def test_unused_cache_full_of_nan_changes_nothing(driver):
    driver.feed({row: tokens(LENGTH) for row in range(ROWS)}, slice(0))
    for tensor in driver.backend.cache.tensors:
        tensor.fill(np.nan)
    driver.history = [[] for _ in range(ROWS)]
    driver.feed({1: tokens(3), 2: tokens(20)})
    driver.feed({0: tokens(18), 1: tokens(1), 2: tokens(2)})
    driver.feed({0: tokens(1), 2: tokens(1)})


def test_copied_pages_go_their_own_way_and_a_rollback_forgets(driver):
    driver.feed({0: tokens(21), 3: tokens(50)})
    driver.fork(0, 3)
    driver.feed({0: tokens(1, 1), 3: tokens(1, 2)})
    del driver.history[0][10:]
    driver.feed({3: tokens(3), 0: tokens(2)})
