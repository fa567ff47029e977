"""Checks a kept set through draws alone: seeds are made to land just inside the ends of chosen tokens' shares. A token
wrongly kept or dropped moves those ends."""

from dataclasses import dataclass

import numpy as np

from benchmarks.gpu.devices import poison, require
from twostroke.plugins.binding import ADDEND, CHOICE, Bias, Sample

MARGIN = 3e-7  # of the whole distribution: a few fp32 roundings
GAMMA, MIXERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def seed_for(point, counter):
    """Runs SplitMix64 backwards, to the seed whose output number `counter` is `point` of the way through its range."""

    def unshift(z, bits):
        return z ^ z >> bits ^ z >> 2 * bits

    z = unshift(int(point * 2**53) << 11, 31)
    z = unshift(z * pow(MIXERS[1], -1, 2**64) % 2**64, 27)
    z = unshift(z * pow(MIXERS[0], -1, 2**64) % 2**64, 30)
    return (z - (counter + 1) * GAMMA) % 2**64


def make_choices(rows, **settings):
    choices = np.zeros(rows, CHOICE)
    for name, value in ({"top_p": 1, "repetition_penalty": 1, "seen_row": -1, "banned": -1} | settings).items():
        choices[name] = value
    return choices


def sample(device, logits, choices, seen=None):
    """The tokens, and `seen` afterwards."""
    rows, vocab = logits.shape
    arrays = {"logits": logits, "choices": choices, "tokens": np.full(rows, -9, np.int32)}
    arrays["workspace"] = poison(device.kernels.sample_workspace(rows, vocab))
    buffers = {name: device.put(each) for name, each in (arrays | {"seen": seen}).items() if each is not None}
    device.launch(Sample(**{name: buffer.address for name, buffer in buffers.items()}, rows=rows, vocab=vocab))
    return buffers["tokens"].read(), None if seen is None else buffers["seen"].read()


def sorted_candidates(logits, temperature, top_k, top_p, min_p):
    """The kept tokens and their weights, the plain way."""
    weights = np.exp((logits - logits.max()) / np.float32(temperature)).astype(np.float64)
    if 0 < top_k < len(logits):
        weights[logits < np.sort(logits)[-top_k]] = 0
    ascending = weights.argsort(kind="stable")
    dropped = weights[ascending].cumsum() <= (1 - top_p) * weights.sum()
    weights[ascending[:-1][dropped[:-1]]] = 0
    tokens = np.flatnonzero((weights > 0) & (weights >= min_p))
    return tokens, weights[tokens]


@dataclass(frozen=True)
class Case:
    vocab: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    step: float = 0.0  # logits are rounded to this, to make ties
    tail: float = 0.0  # all but the middle 99 logits lie this far under the best

    def logits(self):
        logits = 3 * np.random.default_rng(self.vocab).standard_normal(self.vocab, np.float32)
        if self.tail:
            in_head = abs(np.arange(self.vocab) - self.vocab // 2) < 50
            logits = np.where(in_head, logits, logits[in_head].max() - np.float32(self.tail))
        return np.round(logits / self.step) * self.step if self.step else logits

    def check(self, device, candidates=sorted_candidates):
        logits = self.logits()
        settings = {name: float(np.float32(getattr(self, name))) for name in ("temperature", "top_p", "min_p")}
        tokens, weights = candidates(logits, top_k=self.top_k, **settings)
        shares = weights.astype(np.float64) / weights.sum(dtype=np.float64)
        ends = shares.cumsum()
        wide = np.flatnonzero(shares > 4 * MARGIN)
        # The tokens most likely to be misjudged: the lightest kept, and the heaviest dropped, through its neighbour.
        dropped = np.where(np.isin(np.arange(self.vocab), tokens), -np.inf, logits)[::-1]
        neighbour = min(tokens[wide].searchsorted(self.vocab - 1 - dropped.argmax()), len(wide) - 1)
        probed = np.unique(wide[[0, -1, len(wide) // 2, shares[wide].argmin(), neighbour]])
        points = [*(ends[probed] - shares[probed] + MARGIN), *(ends[probed] - MARGIN)]
        seeds = np.array([seed_for(point, counter) for counter, point in enumerate(points)], np.uint64)
        choices = make_choices(len(points), seed=seeds, counter=range(len(points)), top_k=self.top_k, **settings)
        chosen = sample(device, np.tile(logits, (len(points), 1)), choices)[0].tolist()
        expected = 2 * tokens[probed].tolist()
        require(chosen == expected, f"{self}: drew {chosen}, not {expected}")


def check_greedy(device, vocab=5001):
    """With ties, a penalty, bans, and rows that have no answer."""
    random = np.random.default_rng(0)
    logits = np.round(2 * random.standard_normal((8, vocab), np.float32))
    logits[2] -= 20  # a penalty multiplies negative scores
    logits[4, -1], logits[5, 0], logits[6, 1:], logits[7, 77] = np.nan, np.inf, -np.inf, np.nan
    choices = make_choices(8, repetition_penalty=1.7, seen_row=[-1, 2, 0, -1, 3, -1, -1, -1])
    choices["banned"][3] = np.argsort(-logits[3], kind="stable")[:8]
    choices["banned"][6:, 3] = 0, 77
    marks = random.random((4, -(-vocab // 32) * 32)) < 0.5
    marks[2, logits[1].argmax()] = marks[0, logits[2].argmax()] = True
    chosen, seen = sample(device, logits, choices, np.packbits(marks, axis=1, bitorder="little").view(np.uint32))

    expected = []
    for scores, choice in zip(logits, choices, strict=True):
        row, penalty = choice["seen_row"], choice["repetition_penalty"]
        if row >= 0:
            scores = np.where(marks[row, :vocab], np.where(scores < 0, scores * penalty, scores / penalty), scores)
        scores = np.where(np.isin(np.arange(vocab), choice["banned"]), -np.inf, scores)
        best = scores.max()
        expected.append(int(scores.argmax()) if np.isfinite(best) else -2 if best == -np.inf else -1)
        if row >= 0 and expected[-1] >= 0:
            marks[row, expected[-1]] = True
    require(chosen.tolist() == expected, f"greedy choice gave {chosen.tolist()}, not {expected}")
    require(seen.tobytes() == np.packbits(marks, axis=1, bitorder="little").tobytes(), "the seen bits are wrong")


def check_bias(device, vocab=1001, capacity=300):
    """Rows with no addend, with one, and with more than a block has threads."""
    random = np.random.default_rng(0)
    logits, counts = random.standard_normal((3, vocab), np.float32), np.int32([1, 0, capacity])
    addends = np.zeros((3, capacity), ADDEND)
    addends["token"] = [random.permutation(vocab)[:capacity] for _ in counts]
    addends["value"] = random.standard_normal(addends.shape)
    buffers = [device.put(each) for each in (logits.copy(), counts, addends)]
    device.launch(Bias(*(each.address for each in buffers), len(counts), vocab, capacity))
    for row, own, count in zip(logits, addends, counts, strict=True):
        row[own["token"][:count]] += own["value"][:count]
    require(np.array_equal(buffers[0].read(), logits), "the biased logits are wrong")


FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 5, "temperature": 2.5},
    {"top_k": 200},
    {"top_p": 0.0},
    {"top_p": 0.9},
    {"top_p": 0.5, "temperature": 30.0},
    {"min_p": 0.05, "temperature": 0.7},
    {"min_p": 1.0},
    {"top_k": 50, "top_p": 0.95, "min_p": 0.01, "temperature": 1.3},
]
CASES = [
    Case(1, top_k=3, top_p=0.5),
    *(Case(vocab, step=step, **each) for vocab, step in [(7, 0), (301, 0), (1153, 2.0)] for each in FILTERS),
    Case(256, top_k=3, top_p=0.5, step=100.0),  # all equal, and 0.0 beside -0.0
    Case(4500, top_p=0.9, tail=11.5),  # segments that top-p skips, but whose sum moves its threshold
]
LONG_CASES = [
    *(Case(vocab, **FILTERS[index]) for vocab in (50_257, 151_936) for index in (5, 9)),
    Case(50_257, top_k=50, top_p=0.8, step=2.0),
    Case(50_257, top_p=0.99, temperature=0.3),  # segments with no mass at all
    Case(50_257, top_p=0.9, min_p=0.02, step=1.0),
    Case(50_257, min_p=0.01),
    Case(50_257, top_k=3000, top_p=0.95, temperature=0.3),
]
