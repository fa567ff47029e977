"""What quantization cost, on text that its calibration never saw."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.manifest import EncoderManifest, Encoding, Stretch
from twostroke.bundle.packing import Tokens, pack
from twostroke.checker.figures import kl_divergence
from twostroke.checker.lanes import Feed, Lanes
from twostroke.host_memory import trim_heap
from twostroke.runtime.batch import Limits
from twostroke.runtime.placement import Placement
from twostroke.runtime.sampling import log_softmax

if TYPE_CHECKING:
    from twostroke.exporter.quantize.samples import Sample

STRETCH = 128  # tokens
_STEP = 128  # tokens in a forward pass, each of which gives a row of logits

Rows = NDArray[np.floating]  # [tokens, vocab] logits, or an encoder's [tokens, width] last hidden states


class Answers(Protocol):
    """Rows that may be on disk, and so are read some at a time."""

    def __getitem__(self, rows: slice, /) -> Rows: ...


@dataclass(frozen=True)
class Losses:
    positions: NDArray[np.int64]  # [tokens]
    by_token: NDArray[np.float64]  # [tokens] the KL from torch, or an encoder's cosine distance
    surprises: NDArray[np.float64]  # how much lower than torch's each next token's log probability is. Decoders only.

    @property
    def mean(self) -> float:
        return float(self.by_token.mean())

    @property
    def perplexity_ratio(self) -> float | None:
        return float(np.exp(self.surprises.mean())) if len(self.surprises) else None

    def first(self, tokens: int) -> "Losses":
        return Losses(self.positions[:tokens], self.by_token[:tokens], self.surprises[:tokens])

    def worst_stretch(self) -> Stretch:
        """Of any STRETCH measured positions in a row. One that several sequences share counts once, by its mean."""
        positions, slots = np.unique(self.positions, return_inverse=True)
        by_position = np.bincount(slots, self.by_token) / np.bincount(slots)
        size = min(STRETCH, len(positions))
        means = np.lib.stride_tricks.sliding_window_view(by_position, size).mean(axis=1)
        start = int(means.argmax())
        return Stretch(first=int(positions[start]), last=int(positions[start + size - 1]), loss=float(means[start]))


def measure_loss(placement: Placement, samples: Sequence["Sample"], answers: Sequence[Answers]) -> Losses:
    """`answers` are torch's, for each sample."""
    trim_heap()
    manifest = placement.bundle.manifest
    if isinstance(manifest, EncoderManifest):
        return _encoder_losses(placement, manifest.encoding, samples, answers)
    longest = max(len(sample.ids) for sample in samples)
    parts = []
    limits = Limits(1, longest)
    with closing(placement.open(limits)) as backend:
        lanes = Lanes(backend, limits)
        for sample, expected in zip(samples, answers, strict=True):
            parts += _decoder_losses(lanes, sample, expected)
    return Losses(
        np.concatenate([sample.positions for sample in samples]),
        np.concatenate([part.by_token for part in parts]),
        np.concatenate([part.surprises for part in parts]),
    )


def text_losses(ids: Sequence[int], found: Rows, expected: Rows) -> Losses:
    """From both sides' logits for a text's tokens, or for the first of them."""
    divergences = []
    surprises = []
    for index, (found_row, expected_row) in enumerate(zip(found, expected, strict=True)):
        ours = found_row.astype(np.float64)
        theirs = expected_row.astype(np.float64)
        divergences.append(kl_divergence(theirs, ours))
        if index + 1 < len(ids):
            following = ids[index + 1]
            surprises.append(log_softmax(theirs)[following] - log_softmax(ours)[following])
    return Losses(np.arange(len(found)), np.array(divergences), np.array(surprises))


def _decoder_losses(lanes: Lanes, sample: "Sample", expected: Answers) -> list[Losses]:
    parts = []
    for start in range(0, len(sample.ids), _STEP):
        step = slice(start, start + _STEP)
        ids = sample.ids[step]
        found = lanes.run({0: Feed(ids, sample.positions[step], start, range(len(ids)))})
        parts.append(text_losses(sample.ids[start:], found, expected[step]))
    return parts


def _encoder_losses(
    placement: Placement, encoding: Encoding, samples: Sequence["Sample"], answers: Sequence[Answers]
) -> Losses:
    distances = []
    with closing(placement.open_graph()) as graph:
        for sample, answer in zip(samples, answers, strict=True):
            expected = answer[:]
            feed = pack([Tokens(sample.ids, [0] * len(sample.ids))], encoding)
            feed[names.POSITION_IDS] = sample.positions.astype(np.int32)
            found = graph.run(feed, [names.LAST_HIDDEN_STATE])[names.LAST_HIDDEN_STATE]
            sizes = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
            distances.append(1 - (found * expected).sum(axis=1, dtype=np.float64) / sizes)
    # Counted from 0, as a user counts a text's tokens. RoBERTa's own start later.
    positions = [sample.positions - sample.positions[0] for sample in samples]
    return Losses(np.concatenate(positions), np.concatenate(distances), surprises=np.empty(0))
