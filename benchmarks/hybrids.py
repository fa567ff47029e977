"""Random hybrid models of 0.5B beside transformers. Usage: python -m benchmarks.hybrids [--prepare] [TYPE ...]

Each has the layers and the vocabulary of its family's smallest model, and is saved in bf16, as those are.
"""

import argparse
import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.engines import THREADS, Transformers, Twostroke
from benchmarks.harness import Worker, let_threads_settle, print_table, prompts, spread
from benchmarks.store import bundle_of, converted

CONFIGS = {
    "qwen3_5_text": {  # Qwen3.5-0.8B, with 12 of its 24 layers
        "num_hidden_layers": 12,
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "lfm2": {  # LFM2-350M, with 24 layers for its 16
        "num_hidden_layers": 24,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14, 18, 20, 22],
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
}
ROUNDS = 3
PROMPT = 128
NEW_TOKENS = {1: 24, 8: 12}  # by batch


def save_checkpoint(model_type, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **CONFIGS[model_type])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def checkpoint_of(model_type):
    return str(converted("random", model_type, lambda out: ["benchmarks.hybrids", "--save", out, model_type]))


def bytes_a_step(checkpoint):
    """What one sequence's step must read: the weights, in the checkpoint's 16 bits, and its state."""
    from twostroke.bundle.manifest import Bundle

    state = Bundle.open(bundle_of(checkpoint)).manifest.state
    numbers = sum(math.prod(tensor.entry) * (1 if tensor.kind == "slot" else PROMPT) for tensor in state)
    return sum(file.stat().st_size for file in Path(checkpoint).glob("*.safetensors")) + 4 * numbers


def faster_transformers(checkpoint):
    """Its name and worker, in the dtype that decodes faster here. Without bf16 instructions, that is fp32 by far."""
    workers = {dtype: Worker(Transformers, checkpoint, dtype) for dtype in Transformers.precisions}
    steps = {dtype: worker.call("timed", prompts(1, 4), 6)[1] for dtype, worker in workers.items()}
    faster, slower = sorted(steps, key=steps.get)
    workers[slower].close()
    return f"transformers, {faster}", workers[faster]


def measure(checkpoint):
    """Milliseconds, by phase and batch, then by engine; and the memory's bandwidth as each round starts."""
    from twostroke.bench import host_bandwidth  # not at the top, where every worker would import it

    peer, peers_worker = faster_transformers(checkpoint)
    workers = {"twostroke": Worker(Twostroke, checkpoint), peer: peers_worker}
    for worker in workers.values():
        worker.call("generate", prompts(max(NEW_TOKENS), 8), 3)
    times = defaultdict(lambda: defaultdict(list))
    bandwidths = []
    for seed in range(ROUNDS):
        let_threads_settle()
        bandwidths.append(host_bandwidth(THREADS))
        for batch, count in NEW_TOKENS.items():
            for name, worker in workers.items():
                prefill, decode, _ = worker.call("timed", prompts(batch, PROMPT, seed), count)
                times["decode", batch][name].append(decode)
                times["prefill", batch][name].append(prefill)
    for worker in workers.values():
        worker.close()
    return times, np.array(bandwidths)


def rows_of(model_type, checkpoint):
    times, bandwidths = measure(checkpoint)
    for (phase, batch), cells in sorted(times.items()):
        ours, theirs = map(np.median, cells.values())
        figures = [spread(each, int(phase == "decode")) for each in cells.values()]
        yield [model_type, f"{phase} ms, {batch} × {PROMPT}", *figures, list(cells)[1], f"**{theirs / ours:.2f}**"]
    shares = 1e5 * bytes_a_step(checkpoint) / bandwidths / times["decode", 1]["twostroke"]
    yield [model_type, f"decode, % of {np.median(bandwidths) / 1e9:.0f} GB/s", spread(shares, 0), "", "", ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(CONFIGS), metavar="TYPE", help=" or ".join(CONFIGS))
    parser.add_argument("--prepare", action="store_true", help="only make the checkpoints and the bundles")
    parser.add_argument("--save", metavar="DIR", help="only write one type's checkpoint there")
    arguments = parser.parse_args()
    if arguments.save:
        save_checkpoint(arguments.types[0], arguments.save)
        return
    checkpoints = {model_type: checkpoint_of(model_type) for model_type in arguments.types}
    for checkpoint in checkpoints.values():
        bundle_of(checkpoint)
    if not arguments.prepare:
        rows = [row for each in checkpoints.items() for row in rows_of(*each)]
        print_table(["Model", "Batch × prompt", "twostroke", "Peer", "Which peer", "× as fast"], rows)


if __name__ == "__main__":
    main()
