"""What the runtime costs on top of the graph: Python, cache capacity and memory."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np
import onnxruntime as ort

import twostroke
from benchmarks.engines import THREADS, lengths
from benchmarks.harness import MODELS, SMOLLM2, Worker, memory_mb, print_table, prompts, seconds
from benchmarks.store import bundle_of

PROMPT, NEW_TOKENS = 128, 64


def python_share(model, batch, **options):
    """The share of a decode step that is spent outside onnxruntime."""
    runs = []
    run = ort.InferenceSession.run_with_iobinding

    def timed(*arguments):
        start = time.perf_counter()
        run(*arguments)
        runs.append((start, time.perf_counter()))

    ort.InferenceSession.run_with_iobinding = timed
    model.generate(prompts(batch, PROMPT), **lengths(NEW_TOKENS), **options)
    ort.InferenceSession.run_with_iobinding = run
    starts, ends = np.array(runs[-NEW_TOKENS + 4 : -4]).T
    return (starts[1:] - ends[:-1]).sum() / (ends[-1] - ends[0])


def capacity_ratio(model):
    """A request's time once the cache has grown to hold 1,000 tokens a row, over its time before."""

    def request(each):
        return seconds(lambda: each.generate(prompts(1, 8, seed=time.time_ns()), **lengths(NEW_TOKENS)))

    with twostroke.load(model.bundle.path, threads=THREADS, max_batch=1, max_length=8 + NEW_TOKENS) as small:
        model.generate(prompts(1, 1000), max_new_tokens=1)
        return np.median([request(model) / request(small) for _ in range(5)])


def measuring(path):
    def measure():
        model = twostroke.load(path, threads=THREADS, prefix_reuse=False)
        weights = (path / "weights.bin").stat().st_size / 1e6
        token = sum(4 * tensor.entry_size for tensor in model.bundle.manifest.state) / 1e6
        shares, memory = [], []
        for batch in (1, 8):
            sampled = python_share(model, batch, do_sample=True, top_p=0.9)
            shares.append(f"{python_share(model, batch):.1%} / {sampled:.1%}")
            memory.append(f"{memory_mb():.0f} of {1.25 * weights + batch * (PROMPT + NEW_TOKENS) * token + 150:.0f}")
        return [*shares, *memory, f"{capacity_ratio(model):.2f}"]

    return measure


def scaling(path):
    def measure(batch, length):
        """Seconds and megabytes, over those of the loaded model."""
        model = twostroke.load(path, threads=THREADS, max_batch=batch)
        model.generate([5], max_new_tokens=1)
        before = memory_mb()
        elapsed = seconds(lambda: model.generate(prompts(batch, length), **lengths(16)))
        return elapsed, memory_mb() - before

    return measure


def growth():
    def run(batch, length):
        with closing(Worker(scaling, bundle_of(SMOLLM2))) as worker:
            return np.array(worker.call(batch, length))

    usual = run(8, PROMPT)
    rows = []
    for name, sizes in ("the batch", (80, PROMPT)), ("the prompt", (8, 10 * PROMPT)):
        rows.append([name, *(f"{each:.1f}" for each in run(*sizes) / usual)])
    print_table(["SmolLM2 at 8 × 128, with ten times", "× time", "× added memory"], rows)


def main():
    rows = []
    for model in MODELS:
        with closing(Worker(measuring, bundle_of(model))) as worker:
            rows.append([Path(model).name, *worker.call()])
    columns = ["Python, batch 1 (greedy / top-p)", "batch 8", "Resident MB, batch 1", "batch 8", "Grown cache / small"]
    print_table(["Model", *columns], rows)
    growth()


if __name__ == "__main__":
    main()
