"""Exports a tiny model of every masked-language type in transformers, and writes the table in docs/encoder-models.md.

A bundle that export published is judged again here, apart from export's own check: on other tokens, in a ragged batch,
and at the full length that it claims. The arguments are as for tests.sweep, and results are saved in build/ likewise.
"""

import sys

import numpy as np
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tests.shortcuts import tracing_once
from tests.sweep import ROOT, Outcome, Result, Sweep, judge_target, main
from tests.tiny import VOCAB
from tests.tiny_encoders import tiny_encoder
from twostroke.bundle.packing import is_padded
from twostroke.errors import summary
from twostroke.exporter.quiet import quiet

LENGTHS = (33, 30, 29, 29, 4, 2, 1)  # near enough to share padded batches


def judge(model_type):
    with quiet(), tracing_once():
        try:
            model = tiny_encoder(model_type)
            if not model.config.is_encoder_decoder:
                alone(tiny_encoder(model_type), list(range(3, 30)))  # on a twin: some models change as they run
        except Exception as error:
            return model_type, Result(Outcome("not tried", summary(error)))
        cpu = judge_target(model, "cpu", compare)
        if cpu.verdict != "matched":
            return model_type, Result(cpu)
        return model_type, Result(cpu, judge_target(model, "tensorrt", compare))


@torch.no_grad()
def alone(model, row):
    ids = torch.tensor([row])
    return model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state[0].numpy()


def compare(loaded, model):
    random = np.random.default_rng(1)
    rows = [random.integers(5, VOCAB, length).tolist() for length in (min(loaded.max_length, 600), *LENGTHS)]
    are_close = []
    for row, found in zip(rows, loaded.encode(rows).last_hidden_state, strict=True):
        expected = alone(model, row)
        are_close.append(np.abs(found[: len(row)] - expected).max() <= 1e-4 * np.abs(expected).max())
    manifest = loaded.bundle.manifest
    return Outcome("matched" if all(are_close) else "WRONG", manifest.max_length_reason or "", batching(manifest))


def batching(manifest):
    if not is_padded(manifest):
        return "packed"
    return "padded" if "attention_mask" in manifest.inputs else "equal lengths"


ENCODERS = Sweep(
    kind="masked-language",
    types=sorted(MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    judge=judge,
    usage=__doc__,
    docs=ROOT / "docs" / "encoder-models.md",
    saved=ROOT / "build" / "sweep-encoders.json",
    least_matched=45,
    most_not_tried=1,
)

if __name__ == "__main__":
    sys.exit(main(ENCODERS, sys.argv[1:]))
