"""Attention with a mask, in plain operators.

onnxruntime's Attention does not broadcast a padding mask over the queries, and reads finfo.min as minus infinity. The
plain form that torch converts to for TensorRT does not give zeros for a query that sees no key.
"""

from typing import Any

import torch
from torch import Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """[..., queries, width] of [..., keys, width]. The mask broadcasts to [..., queries, keys]."""
    converts_as_it_is = attn_mask is None and query.ndim == key.ndim == value.ndim == 4
    if converts_as_it_is or dropout_p or (is_causal and attn_mask is not None):
        return NotImplemented
    if enable_gqa:
        key = _repeated(key, query.shape[-3])
        value = _repeated(value, query.shape[-3])
    if is_causal:
        attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if scale is None:
        scale = query.shape[-1] ** -0.5

    scores = ((query * scale) @ key.transpose(-2, -1)).float()
    if attn_mask is None:
        return scores.softmax(-1).to(value.dtype) @ value
    if attn_mask.dtype == torch.bool:
        sees_a_key = attn_mask.any(-1, keepdim=True)
        scores = torch.where(attn_mask, scores, torch.finfo(torch.float32).min)
    else:
        bias = attn_mask.float()
        sees_a_key = (bias >= torch.finfo(torch.float32).min).any(-1, keepdim=True)
        scores = scores + torch.where(sees_a_key, bias, 0)
    return torch.where(sees_a_key, scores.softmax(-1).to(value.dtype) @ value, 0)


def _repeated(heads: Tensor, count: int) -> Tensor:
    """[..., groups, keys, width] as [..., count, keys, width]."""
    *leading, groups, keys, width = heads.shape
    return heads.unsqueeze(-3).expand(*leading, groups, count // groups, keys, width).flatten(-4, -3)
