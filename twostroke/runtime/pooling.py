"""sentence-transformers' Pooling, and the layers around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Dense, LayerNorm, Pooling, PoolingLayer, PoolingMode
from twostroke.bundle.reference import Tensors
from twostroke.runtime.activations import ACTIVATIONS

Floats = NDArray[np.float32]


def pool(pooling: Pooling, weights: Tensors, states: Sequence[Floats], unpooled: Sequence[int]) -> Floats:
    """[texts, width], from each text's [tokens, hidden_size] and the number of its first tokens to leave out.

    The layers that come after the pooling are left to `apply_layers`.
    """
    vectors = []
    for rows, start in zip(states, unpooled, strict=True):
        rows = apply_layers(pooling.before, weights, rows)
        vectors.append(np.concatenate([_pool_one(mode, rows, start) for mode in pooling.modes]))
    return np.array(vectors, np.float32)


def apply_layers(layers: Sequence[PoolingLayer], weights: Tensors, vectors: Floats) -> Floats:
    """To [rows, width]."""
    for layer in layers:
        if isinstance(layer, Dense):
            vectors = _dense(layer, weights, vectors)
        elif isinstance(layer, LayerNorm):
            centred = vectors - vectors.mean(axis=1, keepdims=True)
            scaled = centred / np.sqrt(vectors.var(axis=1, keepdims=True) + 1e-5)
            vectors = scaled * weights[f"{layer.name}.norm.weight"] + weights[f"{layer.name}.norm.bias"]
        else:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def width_after(layers: Sequence[PoolingLayer], width: int) -> int:
    widths = [layer.outputs for layer in layers if isinstance(layer, Dense)]
    return widths[-1] if widths else width


def _dense(layer: Dense, weights: Tensors, vectors: Floats) -> Floats:
    products = vectors @ weights[f"{layer.name}.linear.weight"].T
    if layer.bias:
        products += weights[f"{layer.name}.linear.bias"]
    outputs: Floats = ACTIVATIONS[layer.activation](products)
    if layer.residual:
        outputs += vectors if layer.inputs == layer.outputs else vectors @ weights[f"{layer.name}.residual.weight"].T
    return outputs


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
