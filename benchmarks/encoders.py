"""Mean-pooled embeddings of 512 texts of mixed lengths, from text to vectors, beside other engines.

Each peer's time is that of its fastest setting. Name models to run only those:
python -m benchmarks.encoders mpnet modernbert deberta --texts 128
With --memory: how far embedding 100,000 short texts raises the process's peak.
"""

import argparse
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.engines import THREADS, CTranslate2
from benchmarks.harness import Worker, memory_mb, print_table, spread
from benchmarks.peers import results
from benchmarks.store import STORE, bundle_of

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "modernbert": "answerdotai/ModernBERT-base",
    "deberta": str(STORE / "random-deberta-v3-base"),
}
IN_CTRANSLATE2 = ("minilm", "bert")  # it has no converter for the others, which are timed in fp32 only
BATCH_TOKENS = 256  # in each of CTranslate2's batches
MOST_DISTANCE = {"fp32": 1e-5, "int8": 0.3}  # past this cosine distance, an engine has done other work
WORDS = "the engine fires once on every turn and its piston draws a fresh charge into a case below unbelievably quickly"


def texts(count=512):
    """Log-uniform, from 4 to 128 words."""
    random = np.random.default_rng(0)
    lengths = np.exp(random.uniform(np.log(4), np.log(128), count)).astype(int)
    return [" ".join(random.choice(WORDS.split(), length)) for length in lengths]


def save_random_deberta(folder):
    """Of deberta-v3-base's sizes and settings, with BERT's tokenizer."""
    from transformers import AutoModel, AutoTokenizer, DebertaV2Config

    from tests.tiny_encoders import DEBERTA_V3

    sizes = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
    AutoTokenizer.from_pretrained(MODELS["bert"]).save_pretrained(folder)
    AutoModel.from_config(DebertaV2Config(**sizes, **DEBERTA_V3)).save_pretrained(folder)


def mean(hidden, mask):
    return np.einsum("btw,bt->bw", hidden, mask.astype(np.float32)) / mask.sum(1, keepdims=True)


def twostroke(model, precision="fp32"):
    import twostroke

    return twostroke.load(bundle_of(model, precision), threads=THREADS).embed


def sentence_transformers(model, precision):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    loaded = SentenceTransformer(model, device="cpu")
    if precision == "int8":
        with warnings.catch_warnings(action="ignore"):  # of its deprecation
            by_channel = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
            torch.ao.quantization.quantize_dynamic(loaded, by_channel, inplace=True)
    return partial(loaded.encode, batch_size=8)  # it pads less than the default of 32, and is faster


def ctranslate2(model, precision, workers):
    """The threads are shared out between that many workers, each of which runs a batch."""
    import ctranslate2
    from tokenizers import Tokenizer

    folder = str(CTranslate2.convert(model, "fp32"))
    kind = CTranslate2.kinds[precision]
    loaded = ctranslate2.Encoder(folder, compute_type=kind, inter_threads=workers, intra_threads=THREADS // workers)
    tokenizer = Tokenizer.from_pretrained(model)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed_batch(rows):
        hidden = np.asarray(loaded.forward_batch(rows).last_hidden_state)
        lengths = np.array(list(map(len, rows)))
        return mean(hidden, np.arange(hidden.shape[1]) < lengths[:, None])

    def embed(given):
        ids = [each.ids for each in tokenizer.encode_batch_fast(given)]
        order = np.argsort([-len(row) for row in ids])
        batches = [[]]
        for index in order:
            if batches[-1] and (len(batches[-1]) + 1) * len(batches[-1][0]) > BATCH_TOKENS:
                batches.append([])
            batches[-1].append(ids[index])
        with ThreadPoolExecutor(workers) as pool:
            return np.concatenate(list(pool.map(embed_batch, batches)))[np.argsort(order)]

    return embed


ENGINES = {  # each one's settings
    "twostroke": [twostroke],
    "sentence-transformers": [sentence_transformers],
    "CTranslate2": [partial(ctranslate2, workers=1), partial(ctranslate2, workers=THREADS)],
}
PEERS = list(ENGINES)[1:]


def memory(count=100_000):
    embed = twostroke(MODELS["minilm"])
    given = [f"the engine fires {number} times" for number in range(count)]
    embed(given[:500])
    before = memory_mb("VmHWM")
    vectors = embed(given)
    growth = memory_mb("VmHWM") - before
    print(f"{count:,} texts: the peak rose by {growth:.0f} MB, for {vectors.nbytes / 1e6:.0f} MB of vectors")


def distance(vectors, exact):
    """The mean cosine distance."""
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(exact, axis=1)
    return float(1 - np.mean((vectors * exact).sum(axis=1) / lengths))


def measure(key, precision, count, rounds):
    """By engine: the seconds of each round at its fastest setting, and its vectors for a few texts."""
    names = [name for name in ENGINES if name != "CTranslate2" or key in IN_CTRANSLATE2]
    workers = [(name, Worker(load, MODELS[key], precision)) for name in names for load in ENGINES[name]]
    for name, worker in workers:
        if worker.failure:
            print(f"{name} was not run: {worker.failure}")
    running = [(name, worker) for name, worker in workers if not worker.failure]
    vectors = {name: worker.call(texts(8)) for name, worker in running}
    by_round = [[worker.timed(texts(count))[0] for _, worker in running] for _ in range(rounds)]
    for _, worker in workers:
        worker.close()
    fastest = {}
    for (name, _), times in zip(running, np.transpose(by_round), strict=True):
        fastest[name] = min(fastest.get(name, times), times, key=np.median)
    return fastest, vectors


def main(chosen, count, rounds):
    rows = []
    losses = []
    ratios = defaultdict(list)
    for key in chosen:
        if key == "deberta" and not Path(MODELS[key], "model.safetensors").exists():
            save_random_deberta(MODELS[key])
        for precision in ("fp32", "int8") if key in IN_CTRANSLATE2 else ("fp32",):
            times, vectors = measure(key, precision, count, rounds)
            if precision == "fp32":
                exact = vectors["twostroke"]
            distances = {name: distance(found, exact) for name, found in vectors.items()}
            assert all(each < MOST_DISTANCE[precision] for each in distances.values()), f"vectors differ: {distances}"
            leads = {name: np.median(times[name] / times["twostroke"]) for name in PEERS if name in times}
            for name, lead in leads.items():
                ratios[name, precision].append(lead)
            label = f"{Path(MODELS[key]).name} {precision}"
            cells = [spread(times[name], 2) if name in times else "not run" for name in ENGINES]
            rows.append([label, *cells, *(f"{leads[name]:.2f}" if name in leads else "" for name in PEERS)])
            if precision == "int8":
                losses.append([label, *(f"{distances[name]:.5f}" if name in times else "" for name in ENGINES)])
    print_table(["Seconds", *ENGINES, *(f"× {name}" for name in PEERS)], rows)
    if losses:
        print_table(["Cosine distance from fp32", *ENGINES], losses)
    for (name, precision), leads in sorted(ratios.items()):
        print(f"Over {name} in {precision}, the geometric mean is {geometric_mean(leads):.2f}.")
    if set(IN_CTRANSLATE2) <= set(chosen):  # for the table of targets
        leads = {precision: list(map(float, ratios["CTranslate2", precision])) for precision in ("fp32", "int8")}
        results.save(leads, "encoders")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}. The default is all.")
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    if arguments.memory:
        memory()
    else:
        main(arguments.models or MODELS, arguments.texts, arguments.rounds)
