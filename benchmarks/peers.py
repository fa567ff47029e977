"""Prefill and decode times beside other engines. Usage: python -m benchmarks.peers [MODEL ...]"""

import sys
from collections import defaultdict

import numpy as np

from benchmarks.engines import ENGINES
from benchmarks.harness import MODELS, Worker, print_table, prompts, spread

PROMPT, NEW_TOKENS, ROUNDS = 128, 64, 5


def measure(workers, batch):
    """Prefill is the time to the first token. A decode step is the mean of what the further tokens add."""
    times = {"prefill": defaultdict(list), "decode": defaultdict(list)}
    for round_ in range(ROUNDS):
        answers = {}
        for name, worker in workers.items():
            if round_ == 0:
                worker.timed(prompts(batch, PROMPT, seed=999), 4)
            first, _ = worker.timed(prompts(batch, PROMPT, 2 * round_), 1)
            whole, answers[name] = worker.timed(prompts(batch, PROMPT, 2 * round_ + 1), NEW_TOKENS)
            times["prefill"][name].append(1e3 * first)
            times["decode"][name].append(1e3 * (whole - first) / (NEW_TOKENS - 1))
        for name, answer in answers.items():
            assert np.shape(answer) == (batch, NEW_TOKENS), f"{name} did other work than it was asked for"
            if answer != answers.get("transformers", answer):
                print(f"{name} gave other tokens than transformers, at batch {batch}", file=sys.stderr)
    return times


def ratio(times, peers):
    """Our speed over that of the fastest of the peers, as the median of the rounds' ratios."""
    ratios = [np.median(np.divide(times[peer], times["twostroke"])) for peer in peers if peer in times]
    return f"{min(ratios):.2f}" if ratios else "not run"


def main(models):
    rows = []
    for model in models:
        workers = {name: Worker(load, model) for name, load in ENGINES.items()}
        for name, worker in workers.items():
            if worker.failure:
                print(f"{name} was not run on {model}: {worker.failure}", file=sys.stderr)
        for batch in (1, 8):
            for phase, times in measure({n: w for n, w in workers.items() if not w.failure}, batch).items():
                cells = [spread(times[name]) if name in times else "not run" for name in ENGINES]
                ratios = ratio(times, ["CTranslate2", "onnxruntime-genai"]), ratio(times, ["transformers"])
                rows.append([model.split("/")[-1], phase, batch, *cells, *ratios])
        for worker in workers.values():
            worker.close()
    print_table(["Model", "ms for", "Batch", *ENGINES, "× best peer", "× transformers"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
