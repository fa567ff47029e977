"""Mean-pooled embeddings of 512 texts of mixed lengths, from text to vectors, beside other engines.

Name models to run only those: python -m benchmarks.encoders mpnet modernbert deberta --texts 128
With --memory: how far embedding 100,000 short texts raises the process's peak.
"""

import argparse
import resource
from pathlib import Path

import numpy as np

from benchmarks.engines import STORE, THREADS, bundle_of, converted
from benchmarks.harness import Worker, print_table, spread

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "modernbert": "answerdotai/ModernBERT-base",
    "deberta": str(STORE / "random-deberta-v3-base"),
}
IN_CTRANSLATE2 = ("minilm", "bert")  # it has no converter for the others
ROUNDS = 3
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
    embed = twostroke(MODELS["minilm"])
    given = [f"the engine fires {number} times" for number in range(count)]
    embed(given[:500])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    vectors = embed(given)
    growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    print(f"{count:,} texts: the peak rose by {growth / 1e6:.0f} MB, for {vectors.nbytes / 1e6:.0f} MB of vectors")


def main(chosen, count):
    engines = {"twostroke": twostroke, "sentence-transformers": sentence_transformers, "CTranslate2": ctranslate2}
    rows = []
    for key in chosen:
        model = MODELS[key]
        if key == "deberta" and not Path(model, "model.safetensors").exists():
            save_random_deberta(model)
        names = [name for name in engines if name != "CTranslate2" or key in IN_CTRANSLATE2]
        workers = {name: Worker(engines[name], model) for name in names}
        times = {name: [] for name, worker in workers.items() if not worker.failure}
        warm = {name: workers[name].timed(texts(8))[1] for name in times}
        for name, vectors in warm.items():
            unit = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in (vectors, warm["twostroke"])]
            assert np.allclose(*unit, atol=1e-3), f"{name} and twostroke give different vectors"
        for _ in range(ROUNDS):
            for name in times:
                times[name].append(workers[name].timed(texts(count))[0])
        cells = [spread(times[name], 2) if name in times else "not run" for name in engines]
        peers = list(engines)[1:]
        ratios = [f"{np.median(np.divide(times[n], times['twostroke'])):.2f}" if n in times else "" for n in peers]
        rows.append([model.split("/")[-1], *cells, *ratios])
        for worker in workers.values():
            worker.close()
    print_table(["Seconds", *engines, "× sentence-transformers", "× CTranslate2"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}. The default is all.")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    if arguments.memory:
        memory()
    else:
        main(arguments.models or MODELS, arguments.texts)
