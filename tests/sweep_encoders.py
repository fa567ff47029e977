"""Exports a tiny model of every masked-language type in transformers, and writes the table in docs/encoder-models.md.

A bundle that export published is judged again here, apart from export's own check: on other tokens, in a ragged batch,
and at the full length that it claims. Usage: python -m tests.sweep_encoders [TYPE ...]
"""

import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import joblib
import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

import twostroke
from tests.sweep import feature
from tests.tiny import VOCAB
from tests.tiny_encoders import tiny_encoder
from twostroke.errors import summary
from twostroke.export import export_model
from twostroke.exporter.source import quiet

DOCS = Path(__file__).parent.parent / "docs" / "encoder-models.md"
MARK = "<!-- `python -m tests.sweep_encoders` writes what follows. -->\n"
LENGTHS = (33, 30, 29, 29, 4, 2, 1)  # the first four are near enough to share a padded batch
LEAST_MATCHED = 35


def alone(model, row):
    ids = torch.tensor([row])
    return model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state[0].numpy()


def path_of(manifest):
    if "query_offsets" in manifest.inputs:
        return "packed"
    return "padded" if "attention_mask" in manifest.inputs else "padded path, with equal lengths only"


def judge(model_type):
    torch.set_num_threads(1)
    random = np.random.default_rng(1)
    with quiet(), tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            model = tiny_encoder(model_type)
            if not model.config.is_encoder_decoder:
                alone(tiny_encoder(model_type), list(range(3, 30)))  # on a twin: some models change as they run
        except Exception as error:
            return model_type, "not tried", summary(error)
        try:
            bundle = twostroke.load(export_model(model, Path(folder, "bundle"), "cpu", progress=False), threads=1)
        except twostroke.UnsupportedModelError as error:
            return model_type, "WRONG" if "do not give torch's answers" in str(error) else "refused", summary(error)
        rows = [random.integers(5, VOCAB, length).tolist() for length in (min(bundle.max_length, 600), *LENGTHS)]
        same = True
        for row, found in zip(rows, bundle.encode(rows).last_hidden_state, strict=True):
            expected = alone(model, row)
            same &= np.abs(found[: len(row)] - expected).max() <= 1e-4 * np.abs(expected).max()
        manifest = bundle.bundle.manifest
        limit = f", up to a limit: {manifest.max_length_reason}" if manifest.max_length_reason else ""
        return model_type, "matched" if same else "WRONG", path_of(manifest) + limit


def table(results):
    groups = defaultdict(list)
    for model_type, verdict, detail in results:
        if verdict == "refused":
            detail = feature(re.sub(r"(\. It cannot be packed| at /).*", "", detail))
        groups[verdict, detail if verdict != "not tried" else "its shrunken config does not run"].append(model_type)
    count = Counter(verdict for _, verdict, _ in results)
    lines = [
        f"Of the {len(results)} masked-language types in transformers {transformers.__version__}, "
        f"**{count['matched']} matched**, {count['refused']} were refused, {count['WRONG']} were wrong and "
        f"{count['not tried']} were not tried.",
        "",
        "| Result | Types |",
        "|---|---|",
    ]
    order = ("WRONG", "matched", "refused", "not tried")
    for (verdict, detail), types in sorted(groups.items(), key=lambda group: (order.index(group[0][0]), -len(group[1]))):
        lines.append(f"| {verdict.capitalize()}: {detail} | {', '.join(types)} |")
    return "\n".join(lines) + "\n"


def main(chosen):
    results = []
    jobs = (joblib.delayed(judge)(each) for each in chosen or sorted(MODEL_FOR_MASKED_LM_MAPPING_NAMES))
    for result in joblib.Parallel(n_jobs=-1, return_as="generator")(jobs):
        print(*result, sep="\t", flush=True)
        results.append(result)
    verdicts = [verdict for _, verdict, _ in results]
    if not chosen:
        DOCS.write_text(DOCS.read_text().partition(MARK)[0] + MARK + "\n" + table(results))
    return "WRONG" in verdicts or (not chosen and verdicts.count("matched") < LEAST_MATCHED)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
