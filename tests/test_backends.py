"""The conformance suite: what every backend promises, through the Backend protocol alone."""

import ctypes

import numpy as np
import pytest

from tests.families import family
from tests.helpers import assert_close, tokens, torch_logits
from twostroke.bundle.manifest import Bundle
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import find_gpu
from twostroke.runtime.backends.tensorrt import store
from twostroke.runtime.batch import Batch, Chunk, Limits, PageCopy
from twostroke.runtime.placement import Placement
from twostroke.runtime.sampling import Choice, choose

ROWS, LENGTH = 4, 160


class Driver:
    """Feeds sequences to a backend, and holds every row that comes back to torch's for the whole sequence."""

    def __init__(self, backend, model, tolerance):
        self.backend, self.model, self.tolerance = backend, model, tolerance
        self.history = [[] for _ in range(ROWS)]
        self.slots = [0] * ROWS  # of each row's recurrent state

    def pages(self, row, length):
        return [row + ROWS * page for page in range(-(-length // self.backend.capacity.page_size))]

    def chunk(self, row, token_ids, cached, indices):
        chunk = Chunk(token_ids, cached, self.pages(row, cached + len(token_ids)), indices)
        if not self.backend.capacity.slots:
            return chunk
        read = self.slots[row]
        self.slots[row] = next(slot for slot in range(3 * row + 1, 3 * row + 4) if slot not in self.slots)
        return chunk._replace(read_slot=read, write_slot=self.slots[row])

    def feed(self, new, wanted=slice(None)):
        chunks, expected = [], []
        for row, token_ids in new.items():
            cached, indices = len(self.history[row]), range(len(token_ids))[wanted]
            self.history[row] += token_ids
            chunks.append(self.chunk(row, token_ids, cached, indices))
            expected.append(torch_logits(self.model, self.history[row])[cached:][wanted])
        found = self.backend.run(Batch.pack(chunks)).logits
        assert len(found) == sum(map(len, expected))
        if len(found):
            assert_close(found, np.concatenate(expected), self.tolerance)

    def fork(self, source, destination):
        length, size = len(self.history[source]), self.backend.capacity.page_size
        pairs = zip(self.pages(source, length), self.pages(destination, length), strict=True)
        self.backend.copy_pages([PageCopy(*pair, min(size, length - i * size)) for i, pair in enumerate(pairs)])
        self.history[destination] = list(self.history[source])
        self.slots[destination] = self.slots[source]


BACKENDS = {
    "dense": ("llama", "cpu"),
    "dense-windows": ("gemma2", "cpu"),
    "dense-both-graphs": ("gemma2", "cpu"),
    "paged": ("gemma2", "tensorrt"),
    "cuda": ("llama", "cuda", "fp16"),
    "dense-hybrid": ("qwen3_5_text", "cpu"),
    "dense-hybrid-both-graphs": ("qwen3_5_text", "cpu"),
    "paged-hybrid": ("qwen3_5_text", "tensorrt"),
    # Not qwen3_5_text: fp16 moves some of its logits by 3% in torch itself.
    "cuda-hybrid": ("lfm2", "cuda", "fp16"),
    "cuda-recurrent": ("mamba2", "cuda", "fp16"),
    "tensorrt-split": ("gemma2", "tensorrt"),
    "tensorrt-shared": ("llama", "tensorrt"),
}
SLOW = ("dense-hybrid-both-graphs", "paged-hybrid", "cuda-hybrid", "cuda-recurrent")


@pytest.fixture(params=[pytest.param(kind, marks=[pytest.mark.full] * (kind in SLOW)) for kind in BACKENDS])
def driver(request, exported):
    kind, limits = request.param, Limits(ROWS, LENGTH)
    bundle, gpu, engines = Bundle.open(exported(*BACKENDS[kind])), None, None
    if kind.startswith(("cuda", "tensorrt")):
        request.getfixturevalue("gpu")
        gpu = find_gpu()
    if kind.startswith("tensorrt"):
        spec = store.choose_spec(bundle, gpu, limits, kind.removeprefix("tensorrt-"))
        engines = store.cached_engines(bundle, spec, gpu, lambda _: None, Progress(shown=False))
    backend = Placement(bundle, gpu, engines).open(limits, threads=1, both_graphs=kind.endswith("both-graphs"))
    yield Driver(backend, family(BACKENDS[kind][0]), 1e-4 if bundle.manifest.dtype == "fp32" else 1e-2)
    backend.close()


def poison(backend):
    """All bits set is NaN in every dtype."""
    blocks = []
    if hasattr(backend, "pools"):
        for pool in backend.pools.all:
            for address, tensor in zip(pool.addresses, pool.tensors, strict=True):
                blocks.append((address, pool.size * pool._page_size * tensor.entry_bytes))
    else:
        memory = backend.cache.memory
        for tensor in *backend.cache.tensors, *backend.slots.tensors:
            blocks.append((memory.address(tensor, 0), memory.item_size * np.prod(tensor.shape)))
        blocks += [(address, backend.slots._slot_bytes) for address in getattr(backend.slots, "_slots", {}).values()]
    for address, size in blocks:
        ctypes.memset(address, 0xFF, int(size))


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
    for row in range(ROWS):
        driver.feed({row: tokens(LENGTH)}, slice(0))
    poison(driver.backend)
    driver.history = [[] for _ in range(ROWS)]
    driver.feed({1: tokens(3), 2: tokens(20)})
    driver.feed({0: tokens(18), 1: tokens(1), 2: tokens(2)})
    driver.feed({0: tokens(1), 2: tokens(1)})


def test_copied_pages_go_their_own_way_and_a_rollback_forgets(driver):
    driver.feed({0: tokens(21), 3: tokens(50)})
    driver.fork(0, 3)
    driver.feed({0: tokens(1, 1), 3: tokens(1, 2)})
    if not driver.backend.capacity.slots:  # a recurrent state cannot be cut
        del driver.history[0][10:]
    driver.feed({3: tokens(3), 0: tokens(2)})


@pytest.mark.parametrize("new", [1, 6], ids=["decode", "prefill"])
def test_choosing_is_the_host_sampler_on_the_logits(driver, new):
    batch = Batch.pack([driver.chunk(row, tokens(new, row), 0, [new - 1]) for row in range(3)])
    logits = driver.backend.run(batch).logits.copy()
    best = logits.argsort()[:, ::-1].tolist()
    choices = [
        Choice(best[0][:3], repetition_penalty=50.0),
        Choice([], seed=2**63 + 5, counter=7, temperature=1.5, top_k=20, top_p=0.9),
        Choice([], banned=best[2][:2]),
    ]
    biased = [
        Choice(own[:1], repetition_penalty=1.1, biased=np.array(own[:10:9]), biases=np.float32([-50, 20]))
        for own in best
    ]
    awkward = [Choice([], banned=best[0][:20]), Choice([], forced=[5])]
    for each in choices, choices[:2], biased, biased[:1], list(filter(driver.backend.can_choose, awkward)):
        chosen, others = driver.backend.run(batch, each)
        assert chosen == list(map(choose, logits.copy(), each))
        np.testing.assert_array_equal(others, logits[len(each) :])
