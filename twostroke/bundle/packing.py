"""An encoder's inputs: several sequences, packed end to end, and padded for a graph that takes them so."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.manifest import EncoderManifest, Encoding


class Tokens(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int]


def pack(sequences: Sequence[Tokens], encoding: Encoding) -> dict[str, NDArray[np.int32]]:
    feed = {
        names.INPUT_IDS: np.concatenate([each.ids for each in sequences]),
        names.POSITION_IDS: np.concatenate([positions(each.ids, encoding.padding_position) for each in sequences]),
        names.QUERY_OFFSETS: np.cumsum([0, *(len(each.ids) for each in sequences)]),
    }
    if encoding.token_types:
        feed[names.TOKEN_TYPE_IDS] = np.concatenate([each.types for each in sequences])
    return {name: values.astype(np.int32) for name, values in feed.items()}


def positions(ids: Sequence[int], padding: int | None) -> NDArray[np.int64]:
    """From 0, or as RoBERTa counts: from just after the padding token's id, which is that token's own position."""
    if padding is None:
        return np.arange(len(ids))
    counts = np.not_equal(ids, padding)
    return np.where(counts, padding + counts.cumsum(), padding)


def unpack(feed: dict[str, NDArray[np.int32]]) -> list[Tokens]:
    ids = feed[names.INPUT_IDS]
    types = feed.get(names.TOKEN_TYPE_IDS, np.zeros_like(ids))
    bounds = pairwise(feed[names.QUERY_OFFSETS])
    return [Tokens(ids[start:stop].tolist(), types[start:stop].tolist()) for start, stop in bounds]


def is_padded(manifest: EncoderManifest) -> bool:
    """Whether its graph takes [sequences, length] tensors."""
    return names.QUERY_OFFSETS not in manifest.inputs


def pad(feed: dict[str, NDArray[np.int32]], inputs: Iterable[str], sequences: range) -> dict[str, NDArray[np.int32]]:
    """Those inputs of a padded graph, for some of the feed's sequences. The padding is zeros, on the right."""
    offsets = feed[names.QUERY_OFFSETS][sequences.start : sequences.stop + 1]
    lengths = np.diff(offsets)
    is_real = np.arange(lengths.max()) < lengths[:, None]
    padded = {}
    for name in inputs:
        padded[name] = np.zeros(is_real.shape, np.int32)
        padded[name][is_real] = 1 if name == names.ATTENTION_MASK else feed[name][offsets[0] : offsets[-1]]
    return padded
