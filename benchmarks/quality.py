"""What quantization costs on unseen texts, at full length. Usage: python -m benchmarks.quality [MODEL ...]"""

import sys
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.harness import MODELS, print_table
from benchmarks.store import bundle_of
from twostroke.bundle.manifest import Bundle
from twostroke.checker.loss import measure_loss
from twostroke.exporter.quantize.samples import Sample
from twostroke.runtime.placement import Placement

TEXTS = Path(__file__).with_name("texts")
LENGTH = 2048  # tokens of each text, if the model holds as many
LONGEST = 8192  # and of all of them joined, for a model that holds more
SCHEMES = ("int8", "int4")


def read_texts(path):
    """Each text's token ids for this bundle, by name."""
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    length = min(LENGTH, Bundle.open(path).manifest.max_length)
    files = sorted(TEXTS.glob("*.txt"))
    return {file.stem: tokenizer.encode(file.read_text(encoding="utf-8")).ids[:length] for file in files}


@torch.no_grad()
def torch_logits(model, ids):
    """In 16 bits, with each row's largest at 0, as export keeps them."""
    logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    return logits.sub_(logits.amax(-1, keepdim=True)).half().numpy()


def losses_of(path, ids, expected):
    return measure_loss(Placement(Bundle.open(path)), [Sample(ids, np.arange(len(ids)))], [expected])


def main(models):
    exports = []
    for model in models:
        short = Path(model).name
        bundles = {scheme: bundle_of(model, scheme) for scheme in SCHEMES}
        source = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        texts = read_texts(bundles["int8"])
        most = min(Bundle.open(bundles["int8"]).manifest.max_length, LONGEST)
        if most > LENGTH:
            texts["joined"] = [token for ids in texts.values() for token in ids][:most]

        rows = {scheme: [] for scheme in SCHEMES}
        for name, ids in texts.items():
            expected = torch_logits(source, ids)
            for scheme, path in bundles.items():
                losses = losses_of(path, ids, expected)
                divergences = [losses.mean, *map(np.mean, np.array_split(losses.by_token, 4))]
                divergences.append(losses.worst_stretch().loss)
                row = [scheme, name, f"{len(ids):,}", f"{losses.perplexity_ratio:.3f}"]
                rows[scheme].append(row + [f"{each:.4f}" for each in divergences])
                print(short, *rows[scheme][-1], sep=" | ", file=sys.stderr)
        quarters = ["1st quarter", "2nd", "3rd", "4th"]
        header = [short, "Text", "Tokens", "Perplexity ×", "Mean KL", *quarters, "Worst 128"]
        print_table(header, [row for scheme in SCHEMES for row in rows[scheme]])

        for scheme, path in bundles.items():
            record = Bundle.open(path).manifest.quantization
            figures = f"{record.size_ratio:.3f}", f"{record.loss:.4f}", f"{record.worst_stretch.loss:.4f}"
            exports.append([short, scheme, *figures])
    print_table(["Model", "Scheme", "Share of the fp32 bytes", "Mean KL at export", "Worst 128"], exports)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
