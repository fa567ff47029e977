"""What many callers cost, how they share the model, and what a step costs the host as the context grows."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import twostroke
from benchmarks.engines import THREADS, lengths
from benchmarks.harness import SMOLLM2, print_table, prompts, seconds
from benchmarks.store import bundle_of
from twostroke.runtime.batch import Capacity, Limits, Outputs
from twostroke.runtime.core import Core
from twostroke.runtime.options import Options
from twostroke.runtime.requests.generation import Generation
from twostroke.runtime.sequences import TokenSequence


def streams(model):
    def run(count):
        threads = []

        async def read(prompt):
            async for _ in model.astream(prompt, events=True, **lengths(4)):
                threads.append(threading.active_count())

        async def main():
            await asyncio.gather(*map(read, prompts(count, 2, count)))

        start = time.process_time()
        asyncio.run(main())
        return time.process_time() - start, max(threads)

    few, few_threads = run(200)
    many, many_threads = run(2000)
    return [
        ["CPU time of 2,000 async streams, over 200", f"{many / few:.1f} ({many_threads} and {few_threads} threads)"]
    ]


def fairness(model):
    def short():
        return seconds(lambda: model.generate(prompts(1, 8, time.time_ns()), **lengths(4)))

    alone = np.median([short() for _ in range(5)])
    loads = {
        "an 8,000-token prompt": (prompts(1, 8000), lengths(1)),
        "another caller's list of 200": (prompts(200, 8), lengths(16)),
    }
    rows = []
    for name, (others, options) in loads.items():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model.generate, others, **options)
            time.sleep(0.5)
            rows.append([f"Time of 8 + 4 tokens beside {name}, over alone", f"{short() / alone:.1f}"])
    return rows


class NoModel:
    """A backend that takes no time, so that what is left is the host's."""

    capacity = Capacity(page_size=16, pages=2**16)
    keeps_idle_pages = True

    def can_choose(self, choice):
        return True

    def reserve(self, pages):
        return pages

    def run(self, batch, choices=()):
        return Outputs([5] * len(choices), np.empty((0, 1), np.float32))


def host_step():
    def step(context):
        core = Core(NoModel(), Limits(64, 2 * context, step_tokens=64 * context))
        for prompt in prompts(64, context):
            core.add(Generation(TokenSequence.of_prompt(prompt, b""), 200, Options()))
        core.step()
        return np.median([seconds(core.step) for _ in range(100)])

    short, long = step(128), step(8192)
    return [["The host's step for 64 sequences of 8,192 tokens, over 128", f"{long / short:.2f} ({1e3 * long:.2f} ms)"]]


if __name__ == "__main__":
    with twostroke.load(bundle_of(SMOLLM2), threads=THREADS) as loaded:
        print_table(["SmolLM2", "Ratio"], streams(loaded) + fairness(loaded) + host_step())
