"""Exports a tiny model of every causal type that transformers lists, and writes the table in docs/models.md.

A bundle that export published is judged again here, apart from export's own check: on other tokens, at the full length
that it claims, and through generation. Usage: python -m tests.sweep [TYPE ...]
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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import twostroke
from tests.tiny import VOCAB, tiny_model
from twostroke.errors import summary
from twostroke.export import export_model
from twostroke.exporter.source import quiet

DOCS = Path(__file__).parent.parent / "docs" / "models.md"
MARK = "<!-- `make sweep` writes what follows. -->\n"


def judge(model_type):
    torch.set_num_threads(1)
    with quiet(), tempfile.TemporaryDirectory() as folder, torch.no_grad():
        tokens = torch.randint(3, VOCAB, (1, 4096), generator=torch.Generator().manual_seed(1))
        try:
            model = tiny_model(model_type)
            model(input_ids=tokens[:, :8], use_cache=False)
        except Exception as error:
            return model_type, "not tried", summary(error)
        try:
            bundle = twostroke.load(export_model(model, Path(folder, "bundle"), "cpu", progress=False), threads=1)
        except twostroke.UnsupportedModelError as error:
            return model_type, "refused", summary(error)
        model.set_attn_implementation("eager")
        tokens = tokens[:, : min(bundle.max_length, 600)]
        expected = model(input_ids=tokens, use_cache=False).logits[0].numpy()
        same = np.abs(bundle.forward(tokens[0]) - expected).max() <= 1e-4 * np.abs(expected).max()
        prompt = tokens[0, :5].tolist()
        plain = dict.fromkeys(("eos_token_id", "forced_eos_token_id", "do_sample", "suppress_tokens"))
        new = bundle.generate(prompt, max_new_tokens=min(24, bundle.max_length - 5), **plain).token_ids
        best = model(input_ids=torch.tensor([prompt + new[:-1]]), use_cache=False).logits[0, 4:].argmax(-1)
        same &= new == best.tolist()
        return model_type, "matched" if same else "WRONG", bundle.bundle.manifest.max_length_reason or ""


def feature(refusal):
    """A refusal without the names and figures that are particular to one type."""
    text = re.sub(r"^cannot export \S+: |\.$|\. (Only|Export) .*| \(.*?\)+", "", refusal)
    text = re.sub(r"^\S+ (?=is an encoder|has no head)", "it ", text)
    return re.sub(r"the experts in \S+", "its experts", text)


def tables(results):
    groups = defaultdict(lambda: defaultdict(list))
    for model_type, verdict, detail in results:
        groups[verdict][feature(detail) if verdict != "not tried" else ""].append(model_type)
    count = Counter(verdict for _, verdict, _ in results)
    lines = [
        f"Of the {len(results)} causal types in transformers {transformers.__version__}, "
        f"**{count['matched']} matched**, {count['refused']} were refused and {count['WRONG']} were wrong.",
        f"{count['not tried']} were not tried, because their shrunken config does not run in torch.",
        "",
        "| Result | Types |",
        "|---|---|",
    ]
    for verdict in ("WRONG", "matched", "refused", "not tried"):
        for detail, types in sorted(groups[verdict].items(), key=lambda group: -len(group[1])):
            limited = " up to a limit" * (verdict == "matched" and bool(detail))
            lines.append(f"| {verdict.capitalize()}{limited}{': ' * bool(detail)}{detail} | {', '.join(types)} |")
    return "\n".join(lines) + "\n"


def main(chosen):
    results = []
    jobs = (joblib.delayed(judge)(each) for each in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    for result in joblib.Parallel(n_jobs=-1, return_as="generator")(jobs):
        print(*result, sep="\t", flush=True)
        results.append(result)
    verdicts = [verdict for _, verdict, _ in results]
    if not chosen:
        DOCS.write_text(DOCS.read_text().partition(MARK)[0] + MARK + "\n" + tables(results))
    return "WRONG" in verdicts or (not chosen and verdicts.count("matched") < 80)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
