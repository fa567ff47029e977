"""What quantization cost, on text that its calibration never saw."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from twostroke.bundle import names
from twostroke.bundle.packing import Tokens, pack
from twostroke.parity.figures import kl_divergence
from twostroke.runtime.batch import Batch, Chunk, Limits
from twostroke.runtime.placement import Placement
from twostroke.runtime.sampling import Scores, log_softmax


def measure_loss(
    placement: Placement, sequences: Sequence[list[int]], answers: Sequence[Scores]
) -> tuple[float, float | None]:
    """A decoder's mean KL from torch and its perplexity over torch's, or an encoder's mean cosine distance and None."""
    if encoding := placement.bundle.manifest.encoding:
        with closing(placement.open_graph()) as graph:
            feeds = [pack([Tokens(ids, [0] * len(ids))], encoding) for ids in sequences]
            found = np.concatenate(
                [graph.run(feed, [names.LAST_HIDDEN_STATE])[names.LAST_HIDDEN_STATE] for feed in feeds]
            )
        a, b = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (found, np.concatenate(answers)))
        return float(1 - (a * b).sum(axis=1).mean()), None
    with closing(placement.open(Limits(1, max(map(len, sequences))))) as backend:
        batches = [
            Batch.pack([Chunk(ids, 0, range(-(-len(ids) // backend.page_size)), range(len(ids)))]) for ids in sequences
        ]
        return text_loss(sequences, [backend.forward(batch).copy() for batch in batches], answers)


def text_loss(
    sequences: Sequence[list[int]], found: Sequence[Scores], expected: Sequence[Scores]
) -> tuple[float, float]:
    """From both sides' [tokens, vocab] logits for each sequence: the mean KL, and the ratio of the perplexities."""
    divergences, surprises = [], []
    for ids, ours, theirs in zip(sequences, found, expected, strict=True):
        for following, q, p in zip(ids[1:], ours, theirs, strict=False):
            divergences.append(kl_divergence(p.astype(np.float64), q.astype(np.float64)))
            surprises.append(log_softmax(p)[following] - log_softmax(q)[following])
    return float(np.mean(divergences, dtype=np.float64)), float(np.exp(np.mean(surprises, dtype=np.float64)))
