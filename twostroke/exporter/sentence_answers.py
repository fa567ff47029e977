"""Adds to an encoder's bundle what comes before and after its graph, and what torch answers for that.

Pooling, its layers and the scores' activation run in numpy. They are recorded here in torch, on made-up outputs of the
graph, so that they are held to fp32's tolerance whatever the graph's own dtype.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch.nn import functional

from twostroke.bundle import names
from twostroke.bundle.integrity import file_sizes
from twostroke.bundle.manifest import Dense, EncoderManifest, LayerNorm, Pooling, PoolingLayer, PoolingMode
from twostroke.bundle.reference import AnswerCases, Tensors, save_tensors, with_prefix
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.sentence_chat import settle_chat
from twostroke.exporter.sentence_files import SentenceFiles
from twostroke.exporter.text_files import TextModel

_LENGTHS = (1, 2, 7, 5)
_UNPOOLED = (0, 1, 0, 3)


def complete_encoder(
    manifest: EncoderManifest, files: SentenceFiles, text: TextModel | None, folder: Path
) -> EncoderManifest:
    if manifest.encoding.head in (None, "sequence"):
        record_answers(manifest, files).save(folder / names.ANSWER_CASES)
    if files.pooling_weights:
        save_tensors(folder / names.POOLING_WEIGHTS, files.pooling_weights)
    chat, cases = settle_chat(files, text, manifest.encoding.recipe)
    if text and cases:
        replace(text, cases=[*text.cases, *cases]).save(folder)
    recipe = msgspec.structs.replace(manifest.encoding.recipe, chat=chat)
    encoding = msgspec.structs.replace(manifest.encoding, recipe=recipe)
    return msgspec.structs.replace(manifest, encoding=encoding, files=file_sizes(folder))


def record_answers(manifest: EncoderManifest, files: SentenceFiles) -> AnswerCases:
    recipe = manifest.encoding.recipe
    has_head = manifest.encoding.head == "sequence"
    width = int(manifest.outputs[names.LOGITS if has_head else names.LAST_HIDDEN_STATE].shape[-1])
    generator = torch.Generator().manual_seed(0)
    if has_head:
        vectors = 3 * torch.randn(len(_LENGTHS), width, generator=generator)
        outputs = list(vectors)
    else:
        outputs = [torch.randn(length, width, generator=generator) for length in _LENGTHS]
        vectors = _embed(files.pooling or Pooling((recipe.default_pooling,)), files.pooling_weights, outputs)
    answers = _activate(recipe.activation, vectors)
    return AnswerCases([each.numpy() for each in outputs], np.array(_UNPOOLED), answers.numpy())


def _embed(pooling: Pooling, weights: Tensors, states: list[torch.Tensor]) -> torch.Tensor:
    vectors = []
    for rows, start in zip(states, _UNPOOLED, strict=True):
        rows = _apply(pooling.before, weights, rows)
        vectors.append(torch.cat([_pool(mode, rows, start) for mode in pooling.modes]))
    return _apply(pooling.after, weights, torch.stack(vectors))[:, : pooling.width]


def _pool(mode: PoolingMode, rows: torch.Tensor, start: int) -> torch.Tensor:
    """By a mask, where the runtime slices."""
    places = torch.arange(len(rows))
    mask = places >= start
    if mode == "max":
        return rows.masked_fill(~mask[:, None], -torch.inf).amax(0)
    shares = {
        "cls": places == start,
        "lasttoken": places == places[-1],
        "mean": mask / mask.sum(),
        "mean_sqrt_len_tokens": mask / mask.sum().sqrt(),
        "weightedmean": mask * (places + 1) / (mask * (places + 1)).sum(),
    }
    return shares[mode].float() @ rows


def _apply(layers: Sequence[PoolingLayer], weights: Tensors, vectors: torch.Tensor) -> torch.Tensor:
    for layer in layers:
        if isinstance(layer, Dense):
            _check_width(layer, layer.inputs, vectors)
            own = _own(layer, weights)
            outputs = _activate(
                layer.activation, functional.linear(vectors, own["linear.weight"], own.get("linear.bias"))
            )
            if layer.residual:
                outputs += functional.linear(vectors, own.get("residual.weight", torch.eye(layer.inputs)))
            vectors = outputs
        elif isinstance(layer, LayerNorm):
            _check_width(layer, layer.width, vectors)
            own = _own(layer, weights)
            vectors = functional.layer_norm(vectors, [layer.width], own["norm.weight"], own["norm.bias"])
        else:
            vectors = functional.normalize(vectors)
    return vectors


def _own(layer: Dense | LayerNorm, weights: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(each) for name, each in with_prefix(weights, f"{layer.name}.").items()}


def _check_width(layer: Dense | LayerNorm, width: int, vectors: torch.Tensor) -> None:
    if vectors.shape[1] != width:
        raise UnsupportedModelError(
            f"its sentence-transformers module {layer.name}, a {type(layer).__name__}, takes vectors of {width} "
            f"numbers, and is given {vectors.shape[1]}. Save the model again"
        )


def _activate(name: str, vectors: torch.Tensor) -> Any:
    """The name is one of `Activation`."""
    options = {"dim": 1} if name.endswith("Softmax") else {}
    return getattr(torch.nn, name)(**options)(vectors)
