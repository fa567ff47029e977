"""What continuous batching, prefix reuse, prompt lookup and beam search gain, each beside its baseline."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import twostroke
from benchmarks.engines import THREADS, CTranslate2, Transformers, Twostroke, lengths
from benchmarks.harness import GPT2, MODELS, SMOLLM2, Worker, print_table, prompts, seconds, spread
from benchmarks.store import bundle_of

ROUNDS = 3
SEARCHERS = {"twostroke": Twostroke, "CTranslate2": CTranslate2, "transformers": Transformers}

CODE = '''def summarize(orders):
    """Return the number of orders, their total and their mean."""
    total = 0
    for order in orders:
        if order.cancelled:
            continue
        total += order.price * order.quantity
    count = len([order for order in orders if not order.cancelled])
    mean = total / count if count else 0
    return {"count": count, "total": total, "mean": mean}'''
EDIT = f"Rewrite this function, changing only its name to summarize_orders:\n\n```python\n{CODE}\n```"
PROSE = "Explain how the seasons come about, and why they differ between the hemispheres."


def row(name, baseline, ours, theirs):
    """Each takes the round's number, and gives its time."""
    times = 1e3 * np.array([(ours(index), theirs(index)) for index in range(ROUNDS)])
    return [
        name,
        spread(times[:, 0], 0),
        baseline,
        spread(times[:, 1], 0),
        f"{np.median(times[:, 1] / times[:, 0]):.2f}",
    ]


def mixed_lengths():
    """32 requests, with prompts of 8 to 64 tokens and log-uniform answers of 8 to 128."""
    model = twostroke.load(bundle_of(GPT2), threads=THREADS, prefix_reuse=False)
    random = np.random.default_rng(0)
    counts = np.exp(random.uniform(np.log(8), np.log(128), 32)).astype(int).tolist()
    requests = [(prompts(1, int(random.integers(8, 65)), seed)[0], count) for seed, count in enumerate(counts)]

    def serve(chosen):
        with ThreadPoolExecutor(len(chosen)) as pool:
            list(pool.map(lambda each: model.generate(each[0], **lengths(each[1])), chosen))

    def in_fixed_batches():  # finished rows leave even these, so the baseline pays for no padding
        for start in range(0, len(requests), 8):
            serve(requests[start : start + 8])

    runs = (lambda _: seconds(lambda: serve(requests))), (lambda _: seconds(in_fixed_batches))
    return [row("32 requests of mixed lengths, GPT-2", "fixed batches of 8", *runs)]


def second_turn():
    def first_token(reuse):
        model = twostroke.load(bundle_of(SMOLLM2), threads=THREADS, prefix_reuse=reuse)

        def run(index):
            (history,) = prompts(1, 1000, index)
            (question,) = prompts(1, 20, index)
            model.generate(history, max_new_tokens=1)
            return seconds(lambda: model.generate(history + question, max_new_tokens=1))

        return run

    return [row("First token of 20 more on 1,000, SmolLM2", "no reuse", first_token(True), first_token(False))]


def prompt_lookup():
    model = twostroke.load(bundle_of(SMOLLM2), threads=THREADS, prefix_reuse=False)
    rows = []
    for name, text in ("an edit", EDIT), ("prose", PROSE):

        def run(guesses, text=text):
            messages = [{"role": "user", "content": text}]
            return lambda _: seconds(lambda: model.chat(messages, max_new_tokens=128, prompt_lookup_num_tokens=guesses))

        rows.append(row(f"Prompt lookup on {name}, SmolLM2", "no guesses", run(10), run(0)))
    return rows


def beams():
    rows = []
    for model in MODELS:
        workers = {name: Worker(engine, model) for name, engine in SEARCHERS.items()}

        def run(name, workers=workers):
            workers[name].call("generate", prompts(1, 128, 999), 2, beams=4)
            return lambda index: workers[name].timed("generate", prompts(1, 128, index), 32, beams=4)[0]

        title = f"4 beams, 128 + 32 tokens, {Path(model).name}"
        for peer in ("CTranslate2", "transformers"):
            not_run = [title, "", peer, "not run", ""]
            rows.append(not_run if workers[peer].failure else row(title, peer, run("twostroke"), run(peer)))
        for worker in workers.values():
            worker.close()
    return rows


if __name__ == "__main__":
    table = [each for section in (mixed_lengths, second_turn, prompt_lookup, beams) for each in section()]
    print_table(["Work", "ms", "Baseline", "ms", "× baseline"], table)
