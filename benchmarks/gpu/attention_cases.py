"""Attention calls, in memory poisoned wherever the call must not look, and a float64 reference for them."""

from dataclasses import dataclass, fields

import numpy as np

from benchmarks.gpu.devices import poison, require
from twostroke.plugins.binding import DTYPES, Attention

HEAD_SIZES = (32, 64, 80, 96, 128, 256)
ROUNDOFF = {"fp32": 2.0**-24, "fp16": 2.0**-11, "bf16": 2.0**-8}
# A weight errs, relatively, by its score's error: a few fp32 roundings of scores that reach about 20 here.
SCORE_ERROR = 1e-5


def narrow(values, dtype):
    """As stored. numpy has no bf16, so that is held as its bits."""
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float32 if dtype == "fp32" else np.float16)


def widen(stored):
    if stored.dtype == np.uint16:
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64)


@dataclass(frozen=True)
class Case:
    new: tuple[int, ...]  # tokens, for each sequence
    cached: tuple[int, ...] | None  # None for a call without a cache
    dtype: str = "fp16"
    heads: int = 2
    kv_heads: int = 1
    head_size: int = 32
    page_size: int = 16
    causal: bool = True
    window: int = 0
    softcap: float = 0.0
    scale: float = 0.0  # 0 for head_size ** -0.5
    sinks: float = 0.0  # 0 for none, or else the heads' sinks spread from minus this to this
    # The caches seem to start this many pages before their memory, to reach far offsets without allocating that much.
    skipped_pages: int = 0

    def __str__(self):
        changed = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        return ",".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "")[:110]


class Problem:
    """A case's arrays, named as in the call."""

    def __init__(self, case):
        self.case, self.scale = case, case.scale or case.head_size**-0.5
        random = np.random.default_rng(0)

        def normal(tokens, heads, spread=1):
            return narrow(spread * random.standard_normal((tokens, heads, case.head_size), np.float32), case.dtype)

        # Large queries make attention sharp: near-uniform weights would hide a wrong mask.
        tokens = sum(case.new)
        self.query = normal(tokens, case.heads, spread=3)
        self.key, self.value = normal(tokens, case.kv_heads), normal(tokens, case.kv_heads)
        self.query_offsets = np.cumsum([0, *case.new], dtype=np.int32)
        self.output = narrow(np.full(self.query.shape, np.nan), case.dtype)
        if case.sinks:
            self.sinks = narrow(np.linspace(-case.sinks, case.sinks, case.heads), case.dtype)
        if case.cached is None:
            return
        self.cached_lengths = np.array(case.cached, np.int32)
        needs = -(-(self.cached_lengths + case.new) // case.page_size)
        pages = needs.sum() + 2
        self.page_table = random.integers(pages, size=(len(needs), needs.max() + 20), dtype=np.int32)
        self.key_cache = narrow(np.full((pages, case.page_size, *self.key.shape[1:]), np.nan), case.dtype)
        self.value_cache = self.key_cache.copy()
        *owned, spare = np.split(random.permutation(pages), needs.cumsum())
        self.stray_page = int(spare[0])  # what stands in for the pages before a window; None to keep them
        for index, own in enumerate(owned):
            self.page_table[index, : len(own)] = own
            for cache in self.key_cache, self.value_cache:
                cache[self.slots(index, 0, case.cached[index])] = normal(case.cached[index], case.kv_heads)

    def slots(self, index, start, count):
        number, slot = np.divmod(np.arange(start, start + count), self.case.page_size)
        return self.page_table[index, number], slot

    def given_table(self):
        """The page table as the runtime gives it, once the pages that lie wholly before a window are given up."""
        table = self.page_table.copy()
        if self.case.window and self.stray_page is not None:
            first_keys = np.maximum(self.cached_lengths - self.case.window + 1, 0)
            table[np.arange(table.shape[1]) < first_keys[:, None] // self.case.page_size] = self.stray_page
        return table

    def stage(self, device):
        """The call, and the buffers that it points to."""
        case = self.case
        buffers = {name: device.put(each) for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        if case.cached is not None:
            buffers["page_table"] = device.put(self.given_table() + case.skipped_pages)
        workspace = device.kernels.attention_workspace(len(case.new), case.heads, case.head_size)
        buffers["workspace"] = device.put(poison(workspace))
        call = Attention(
            **{name: buffer.address for name, buffer in buffers.items()},
            **{name: getattr(case, name) for name in ("heads", "kv_heads", "head_size", "page_size")},
            **{name: getattr(case, name) for name in ("causal", "window", "softcap")},
            dtype=DTYPES[case.dtype],
            tokens=sum(case.new),
            sequences=len(case.new),
            table_width=0 if case.cached is None else self.page_table.shape[1],
            scale=self.scale,
        )
        if case.skipped_pages:
            call.key_cache -= case.skipped_pages * self.key_cache[0].nbytes
            call.value_cache -= case.skipped_pages * self.value_cache[0].nbytes
        return call, buffers

    def run(self, device):
        call, buffers = self.stage(device)
        device.launch(call)
        return {name: buffers[name].read() for name in ("output", "key_cache", "value_cache") if name in buffers}

    def reference(self):
        """The output, and how far rounding alone can move each element of it."""
        case, outputs, magnitudes = self.case, [], []
        for index, new in enumerate(case.new):
            own = slice(*self.query_offsets[index : index + 2])
            keys, values = self.key[own], self.value[own]
            if case.cached is not None:
                past = self.slots(index, 0, case.cached[index])
                keys, values = np.vstack([self.key_cache[past], keys]), np.vstack([self.value_cache[past], values])
            # [kv_heads, group, tokens, head_size]
            keys, values = (widen(each).transpose(1, 0, 2)[:, None] for each in (keys, values))
            queries = widen(self.query[own]).transpose(1, 0, 2).reshape(case.kv_heads, -1, new, case.head_size)
            scores = queries @ keys.swapaxes(2, 3) * self.scale
            if case.softcap:
                scores = case.softcap * np.tanh(scores / case.softcap)
            positions = np.arange(keys.shape[2])
            distance = positions[-new:, None] - positions
            scores[..., ((distance < 0) & case.causal) | (abs(distance) >= (case.window or np.inf))] = -np.inf
            sinks = widen(self.sinks).reshape(case.kv_heads, -1, 1, 1) if case.sinks else -np.inf
            highest = np.maximum(scores.max(-1, keepdims=True), sinks)
            weights = np.exp(scores - highest)
            weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - highest)
            for results, mixed in (outputs, weights @ values), (magnitudes, weights @ abs(values)):
                results.append(mixed.reshape(case.heads, new, -1).transpose(1, 0, 2))
        output, magnitude = np.vstack(outputs), np.vstack(magnitudes)
        # Each weight is rounded once, for the tensor cores, and so is the output. 2^-24 is fp16's smallest step.
        return output, ROUNDOFF[case.dtype] * (magnitude + abs(output)) + SCORE_ERROR * magnitude + 2.0**-24

    def check_output(self, output, rows=slice(None)):
        expected, bound = self.reference()
        worst = (abs(widen(output) - expected) / bound)[rows].max()
        require(worst <= 1, f"{self.case}: the output's error is {worst:.3g} times what rounding explains")

    def check(self, device):
        self.check_results(self.run(device))

    def check_results(self, results):
        self.check_output(results["output"])
        if self.case.cached is None:
            return
        for name, packed in ("key_cache", self.key), ("value_cache", self.value):
            expected = getattr(self, name).copy()
            for index, rows in enumerate(np.split(packed, self.query_offsets[1:-1])):
                expected[self.slots(index, self.case.cached[index], len(rows))] = rows
            require(results[name].tobytes() == expected.tobytes(), f"{self.case}: {name} is not as it should be")


def decode(*cached, **options):
    return Case((1,) * len(cached), cached, **options)


def _for_dtype(dtype):
    for size in HEAD_SIZES:
        yield decode(0, 37, 300, dtype=dtype, head_size=size, heads=6, kv_heads=2)
        yield Case((45, 3, 7), (0, 70, 140), dtype, head_size=size, heads=6, kv_heads=2)
    for group in 1, 4, 7, 8, 17, 40, 71, 130:
        yield decode(5, 150, dtype=dtype, heads=2 * group, kv_heads=2)
    yield decode(20, 140, dtype=dtype, heads=130, head_size=256)  # outgrows shared memory
    yield decode(0, 14, 15, 16, 17, 62, 63, 64, 127, 128, 129, 255, 256, dtype=dtype)
    yield Case((1, 127, 128, 129, 1, 64, 2), (0, 0, 0, 0, 64, 63, 15), dtype, heads=1)
    yield Case((5, 1, 2), (15, 16, 0), dtype, heads=71)
    for window in 1, 24, 200:
        yield decode(3, 23, 24, 199, 200, 450, dtype=dtype, window=window)
        yield Case((150, 1, 70), (0, 260, 230), dtype, heads=1, window=window)
    yield decode(9, 200, dtype=dtype, softcap=5.0, scale=0.3)
    yield Case((70, 2), (9, 0), dtype, softcap=5.0, scale=0.3, window=40)
    yield Case((1, 131, 7), None, dtype, causal=False)
    yield Case((1, 200, 7), None, dtype, causal=False, window=17)
    yield Case((1, 1), None, dtype, causal=False)
    yield Case((70, 3), None, dtype)
    yield Case((70, 3), (20, 5), dtype, causal=False, window=30)
    yield decode(5, 900, 20, 70, dtype=dtype)  # ragged
    yield Case((4, 1, 8, 9), (700, 3, 126, 250), dtype)  # guesses, of which the last outgrow a decode tile
    yield Case((8, 3), (250, 61), dtype, window=100)
    yield Case((7, 2), (124, 0), dtype, causal=False)
    yield Case((130, 1, 20), (500, 300, 0), dtype)  # a chunk, beside a sequence that decodes
    # Scores of 10^10 and 10^26, either side of 0.
    for scale in 1e9, 1e25:
        yield Case((1, 1, 70), (0, 300, 0), dtype, heads=8, scale=scale)
    # Sinks, in whole tiles and cut ones of both kernels. Groups of 3 begin a second tile in the middle of a token.
    grouped = {"heads": 6, "kv_heads": 2}
    yield Case((1, 2, 1), (0, 37, 400), dtype, **grouped, sinks=9.0)
    yield Case((50, 9), (0, 300), dtype, **grouped, sinks=9.0)
    yield Case((50, 1), None, dtype, **grouped, causal=False, sinks=9.0)
    yield Case((20, 1), (70, 150), dtype, window=24, softcap=5.0, scale=0.3, sinks=7.0)
    yield Case((20, 1), (200, 200), dtype, heads=3, sinks=6e4)  # far either side of every score
    yield decode(4, 140, dtype=dtype, page_size=5)
    yield Case((20, 2), (3, 70), dtype, page_size=1)
    yield decode(0, 140, dtype=dtype, skipped_pages=2**23)  # 2^32 elements
    yield Case((20, 2), (3, 70), dtype, skipped_pages=2**23)


CASES = [case for dtype in DTYPES for case in _for_dtype(dtype)]
LONG_CASES = [
    *(decode(32_768, 2, dtype=dtype) for dtype in DTYPES),
    *(Case((3, 9), (32_767, 8000), dtype) for dtype in DTYPES),
    decode(*range(0, 420, 2)),  # more sequences than a warp can look at in one go
    Case((1, 9, 2, 70) * 10, tuple(range(0, 400, 10))),  # likewise, for both kernels at once
]
# Full chips and long pipelines, which take too long to emulate.
GPU_CASES = [
    *(decode(*[2047] * 8, dtype=dtype, heads=32, kv_heads=8, head_size=128) for dtype in DTYPES),
    *(Case((700, 1, 333), (0, 900, 100), dtype, heads=32, kv_heads=8, head_size=128) for dtype in DTYPES),
    Case((1024, 512), (0, 0), heads=12, kv_heads=12, head_size=64),
    decode(16_000, *range(20, 340, 20), heads=32, kv_heads=8, head_size=128),  # one long sequence among short ones
    Case((1, 2) * 50, tuple(range(0, 600, 6)), heads=32, kv_heads=8, head_size=64),  # several sequences to a block
    Case((4, 5, 1, 5), (6000, 4000, 900, 30), "bf16", heads=32, kv_heads=8, head_size=128),  # guesses
    Case((512,), (1536,), heads=32, kv_heads=8, head_size=128),  # the runtime's chunks
    Case((512,), (512,), heads=12, kv_heads=12, head_size=64),
    Case((300, 1, 1), (200, 3000, 5), "bf16", heads=64, kv_heads=8, head_size=64, sinks=9.0),
    Case((300, 1), (200, 3000), "bf16", heads=64, kv_heads=8, head_size=64, window=128, sinks=9.0),  # gpt-oss
    Case((700, 90), None, heads=12, kv_heads=12, head_size=64, causal=False, window=65),  # ModernBERT
    Case((128,) * 40, (10,) * 40, heads=64, kv_heads=8),  # so many tiles that an H100 cuts none
]
