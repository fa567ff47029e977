"""EmbeddingBag on rows of equal length. torch converts it to a loop over the bags, which TensorRT cannot parse."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    max_norm: float | None = None,
    norm_type: float = 2,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    **_: object,
) -> Any:
    if input.ndim != 2:
        return NotImplemented
    rows = functional.embedding(input, weight, max_norm=max_norm, norm_type=norm_type).float()  # [bags, ids, width]
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    counted = (input != padding)[..., None]
    if mode == "max":
        largest = torch.where(counted, rows, torch.finfo(rows.dtype).min).amax(1)
        return torch.where(counted.any(1), largest, 0).to(weight.dtype)
    total = torch.where(counted, rows, 0).sum(1)
    if mode == "mean":
        total = total / counted.sum(1).clamp(min=1)
    return total.to(weight.dtype)
