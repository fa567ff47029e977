"""Runs each engine in a process of its own, so that runs can be interleaved and no two share a thread pool."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.store import NotRunError

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = (GPT2, SMOLLM2)

_loaded = None


class Worker:
    """Holds what `load(*arguments)` returns. `failure` says why, if it could not be loaded."""

    def __init__(self, load, *arguments):
        self._pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))
        self.failure = None
        try:
            self._pool.submit(_load, load, *arguments).result()
        except (NotRunError, ImportError) as error:
            self.failure = str(error)

    def timed(self, *arguments, **options):
        """The seconds that one call takes, and its result."""
        let_threads_settle()
        return self._pool.submit(_timed, *arguments, **options).result()

    def call(self, *arguments, **options):
        _, result = self.timed(*arguments, **options)
        return result

    def peak_mb(self):
        return self._pool.submit(memory_mb, "VmHWM").result()

    def close(self):
        self._pool.shutdown()


def let_threads_settle():
    """The last engine's threads spin for a while, and would take cores from the next."""
    time.sleep(0.1)


def prompts(batch, length, seed=0):
    return np.random.default_rng([seed, batch, length]).integers(100, 20_000, (batch, length)).tolist()


def memory_mb(field="VmRSS"):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024 / 1e6


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def spread(values, digits=1):
    """The median, and half the distance between the quartiles as a share of it."""
    low, middle, high = np.percentile(values, [25, 50, 75])
    median = f"{middle:.{digits}f}"
    return f"{median} ±{(high - low) / 2 / middle:.0%}" if len(values) > 1 else median


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def _load(load, *arguments):
    global _loaded
    _loaded = load(*arguments)


def _timed(*arguments, **options):
    start = time.perf_counter()
    result = _loaded(*arguments, **options)
    return time.perf_counter() - start, result
