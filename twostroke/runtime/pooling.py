"""From an encoder's outputs to what sentence-transformers gives: a text's vector, or a pair's scores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Activation, Pooling, PoolingMode

Floats = NDArray[np.float32]


def pool(pooling: Pooling, hidden_size: int, states: Sequence[Floats], unpooled: Sequence[int]) -> Floats:
    """[texts, width], from each text's [tokens, hidden_size] and the number of its first tokens to leave out."""
    vectors = np.empty((len(states), len(pooling.modes) * hidden_size), np.float32)
    for vector, rows, start in zip(vectors, states, unpooled, strict=True):
        vector[:] = np.concatenate([_pool_one(mode, rows, start) for mode in pooling.modes])
    if pooling.normalize:
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors[:, : pooling.width]


def _pool_one(mode: PoolingMode, rows: Floats, start: int) -> Any:
    kept = rows[start:]
    if not len(kept):  # the prompt took every token; these are sentence-transformers' answers
        return rows[0] if mode == "cls" else np.full(rows.shape[1], -np.inf if mode == "max" else 0)
    match mode:
        case "cls":
            return kept[0]
        case "lasttoken":
            return kept[-1]
        case "max":
            return kept.max(axis=0)
        case "mean":
            return kept.mean(axis=0)
        case "mean_sqrt_len_tokens":
            return kept.sum(axis=0) / len(kept) ** 0.5
        case "weightedmean":
            return np.average(kept, axis=0, weights=np.arange(start + 1, len(rows) + 1))


def _log_sigmoid(logits: Floats) -> Any:
    return -np.logaddexp(0, -logits)


def _log_softmax(logits: Floats) -> Any:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


ACTIVATIONS: dict[Activation, Callable[[Floats], Any]] = {  # of [pairs, labels]
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(_log_sigmoid(logits)),
    "LogSigmoid": _log_sigmoid,
    "Softmax": lambda logits: np.exp(_log_softmax(logits)),
    "LogSoftmax": _log_softmax,
    "Tanh": np.tanh,
    "ReLU": lambda logits: np.maximum(logits, 0),
    "Softplus": lambda logits: np.logaddexp(0, logits),
}
