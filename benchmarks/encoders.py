"""Mean-pooled embeddings of 512 texts of mixed lengths, from text to vectors, beside other engines.

With --memory: how far embedding 100,000 short texts raises the process's peak.
"""

import resource
import sys

import numpy as np

from benchmarks.engines import THREADS, bundle_of, converted
from benchmarks.harness import Worker, print_table, spread

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")
ROUNDS = 3
WORDS = "the engine fires once on every turn and its piston draws a fresh charge into a case below unbelievably quickly"


def texts(count=512):
    """Log-uniform, from 4 to 128 words."""
    random = np.random.default_rng(0)
    lengths = np.exp(random.uniform(np.log(4), np.log(128), count)).astype(int)
    return [" ".join(random.choice(WORDS.split(), length)) for length in lengths]


def mean(hidden, mask):
    return np.einsum("btw,bt->bw", hidden, mask.astype(np.float32)) / mask.sum(1, keepdims=True)


def twostroke(model):
    import twostroke

    return twostroke.load(bundle_of(model), threads=THREADS).embed


def sentence_transformers(model):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    return SentenceTransformer(model, device="cpu").encode


def ctranslate2(model):
    import ctranslate2
    from transformers import AutoTokenizer

    converter = ["ctranslate2.converters.transformers", "--model", model, "--quantization", "float32", "--force"]
    folder = converted("ctranslate2", model, lambda out: [*converter, "--output_dir", out])
    loaded = ctranslate2.Encoder(str(folder), compute_type="float32", intra_threads=THREADS)
    tokenizer = AutoTokenizer.from_pretrained(model)

    def embed(given, batch=16):
        ids = tokenizer(given)["input_ids"]
        order, vectors = np.argsort(list(map(len, ids))), []
        for start in range(0, len(ids), batch):
            rows = [ids[index] for index in order[start : start + batch]]
            hidden = np.array(loaded.forward_batch(rows).last_hidden_state)
            vectors.append(mean(hidden, np.arange(hidden.shape[1]) < np.array(list(map(len, rows)))[:, None]))
        return np.concatenate(vectors)[np.argsort(order)]

    return embed


def memory(count=100_000):
    embed = twostroke(MODELS[0])
    given = [f"the engine fires {number} times" for number in range(count)]
    embed(given[:500])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    vectors = embed(given)
    growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    print(f"{count:,} texts: the peak rose by {growth / 1e6:.0f} MB, for {vectors.nbytes / 1e6:.0f} MB of vectors")


def main():
    engines = {"twostroke": twostroke, "sentence-transformers": sentence_transformers, "CTranslate2": ctranslate2}
    rows = []
    for model in MODELS:
        workers = {name: Worker(load, model) for name, load in engines.items()}
        times = {name: [] for name, worker in workers.items() if not worker.failure}
        warm = {name: workers[name].timed(texts(8))[1] for name in times}
        for name, vectors in warm.items():
            unit = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in (vectors, warm["twostroke"])]
            assert np.allclose(*unit, atol=1e-3), f"{name} and twostroke give different vectors"
        for _ in range(ROUNDS):
            for name in times:
                times[name].append(workers[name].timed(texts())[0])
        cells = [spread(times[name], 2) if name in times else "not run" for name in engines]
        peers = list(engines)[1:]
        ratios = [f"{np.median(np.divide(times[n], times['twostroke'])):.2f}" if n in times else "" for n in peers]
        rows.append([model.split("/")[-1], *cells, *ratios])
        for worker in workers.values():
            worker.close()
    print_table(["Seconds", *engines, "× sentence-transformers", "× CTranslate2"], rows)


if __name__ == "__main__":
    if "--memory" in sys.argv:
        memory()
    else:
        main()
