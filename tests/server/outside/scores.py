"""lm-eval's answers from our server, beside those of its own hf backend. Runs in the tools' environment."""

import sys
from pathlib import Path

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

TOLERANCE = 1e-3  # of a sum of log-probabilities


def evaluate(backend, **arguments):
    """The log-likelihoods, whether each choice is the greedy one, and the generated texts."""
    manager = TaskManager(include_path=Path(__file__).with_name("tasks"), include_defaults=False)
    tasks = ["choices", "continuations"]
    results = simple_evaluate(backend, arguments, tasks, batch_size=4, device="cpu", task_manager=manager)
    choices = [choice for sample in results["samples"]["choices"] for choice in sample["filtered_resps"]]
    likelihoods, greedy = zip(*choices, strict=True)
    return np.array(likelihoods), greedy, [sample["filtered_resps"] for sample in results["samples"]["continuations"]]


def main(url, name, checkpoint):
    ours = {"base_url": f"{url}/v1/completions", "model": name, "tokenizer": checkpoint, "max_retries": 1}
    likelihoods, greedy, texts = evaluate("local-completions", tokenizer_backend="huggingface", **ours)
    hf_likelihoods, hf_greedy, hf_texts = evaluate("hf", pretrained=checkpoint, dtype="float32")
    difference = np.abs(likelihoods - hf_likelihoods).max()
    print(f"{len(likelihoods)} log-likelihoods, from {likelihoods.min():.1f} to {likelihoods.max():.1f}.")
    print(f"They differ from the hf backend's by at most {difference:.1e}; the limit is {TOLERANCE:.0e}.")
    print(f"{sum(greedy)} are greedy choices, and {'the same' if greedy == hf_greedy else 'OTHERS'} are with hf.")
    unequal = [pair for pair in zip(texts, hf_texts, strict=True) if pair[0] != pair[1]]
    print(f"{len(texts) - len(unequal)} of {len(texts)} generated texts are equal.", *unequal, sep="\n")
    return 0 if difference <= TOLERANCE and greedy == hf_greedy and not unequal else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
