"""Our side of transformers' attention interface: reading a call, and standing in for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from twostroke.bundle.manifest import AttentionLayer
from twostroke.errors import UnsupportedModelError

OPAQUE_ATTENTION = "Attention"

_SINKS = ("s_aux", "sinks")  # two names for one option
_UNDERSTOOD = {"scaling", "softcap", "sliding_window", "is_causal", "dropout", "deterministic", *_SINKS}
_PASSED_THROUGH = {  # a model's own arguments, which reach attention in its **kwargs
    *("position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "position_embeddings"),
    *("token_type_ids", "output_attentions", "output_hidden_states", "output_router_logits"),
}
_FEATURES = {
    **dict.fromkeys(("position_bias", "alibi"), "a position bias on the attention scores"),
    **dict.fromkeys(("indices", "block_indices"), "sparse attention"),
}


@dataclass(frozen=True)
class Mask:
    causal: bool = True
    window: int | None = None
    chunk: int | None = None  # set when it is causal only for sequences up to this long


class Operands(NamedTuple):
    """An opaque node's inputs. Each part is empty if the node lacks it."""

    heads: Sequence[ir.Value | None]  # the queries, keys and values
    sinks: Sequence[ir.Value | None]
    angles: Sequence[ir.Value | None]  # the cosines and sines, once RoPE is folded in

    @classmethod
    def of(cls, node: ir.Node, layer: AttentionLayer) -> "Operands":
        first_angle = 4 if layer.sinks else 3
        return cls(node.inputs[:3], node.inputs[3:first_angle], node.inputs[first_angle:])


def swap_attention(model: PreTrainedModel, attention: Callable[..., Any], mask: Callable[..., Any]) -> None:
    AttentionInterface.register("twostroke", attention)
    AttentionMaskInterface.register("twostroke", mask)
    model.set_attn_implementation("twostroke")


def read_mask(visible: Callable[..., torch.Tensor], local_size: int | None, max_length: int) -> Mask | None:
    """Names the pattern of a mask function, by trying it around its edges. None if it is not one that we know."""
    size = local_size if local_size and local_size < max_length else None
    edges = (size - 1, size, size + 1, 2 * size + 1) if size else ()
    queries = torch.tensor([q for q in (0, 1, 2, 17, *edges, max_length - 1) if q < max_length])[:, None]
    keys = torch.arange(max_length)[None]
    zero = torch.zeros((), dtype=torch.long)
    try:
        found = visible(zero, zero, queries, keys)
    except (IndexError, RuntimeError):  # it looks something up for each token
        return None
    causal = keys <= queries
    if found.all():
        return Mask(causal=False)
    if (found == causal).all():
        return Mask()
    if size is None:
        return None
    if (found == causal & (keys > queries - size)).all():
        return Mask(window=size)
    if (found == causal & (keys // size == queries // size)).all():
        return Mask(chunk=size)
    for window in size, size + 1:  # models differ on whether the size counts the token itself
        if (found == ((keys - queries).abs() < window)).all():
            return Mask(causal=False, window=window)
    return None


def read_call(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Mask, options: dict[str, Any]
) -> AttentionLayer:
    """What one call asks for. Every option is either implemented or refused."""
    for name, option in options.items():
        if option is not None and name not in _UNDERSTOOD | _PASSED_THROUGH:
            raise UnsupportedModelError(f"it uses {_FEATURES.get(name, 'an unknown attention option')} ({name})")
    if options.get("dropout"):
        raise UnsupportedModelError("it applies attention dropout even in evaluation mode")
    if query.shape[0] != 1 or query.shape[2] != key.shape[2] or query.shape[1] % key.shape[1]:
        raise UnsupportedModelError("it attends to keys other than one for each token")
    sinks = _sinks(options)
    if sinks and [getattr(each, "shape", None) for each in sinks] != [(query.shape[1],)]:
        raise UnsupportedModelError("it uses attention sinks other than one for each head, the same for every token")
    scale = options.get("scaling")
    head_size = max(key.shape[3], value.shape[3])
    return AttentionLayer(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_size=8 * math.ceil(head_size / 8),  # zeros fill it: the kernels take multiples of 8
        scale=float(query.shape[3] ** -0.5 if scale is None else scale),
        causal=mask.causal,
        window=mask.window,
        softcap=float(options["softcap"]) if options.get("softcap") else None,
        sinks=bool(sinks),
    )


def _sinks(options: dict[str, Any]) -> list[torch.Tensor]:
    return [options[name] for name in _SINKS if options.get(name) is not None]


def opaque_attention(
    index: int,
    layer: AttentionLayer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    options: dict[str, Any],
) -> torch.Tensor:
    """One node over [tokens, heads * head_size] tensors, in place of attention over [batch, heads, length, size].

    If the layer has sinks, they are its fourth input: [heads].
    """

    def packed(heads: torch.Tensor) -> torch.Tensor:
        if heads.shape[3] < layer.head_size:
            heads = torch.nn.functional.pad(heads, (0, layer.head_size - heads.shape[3]))
        return heads.to(value.dtype).transpose(1, 2).reshape(-1, heads.shape[1] * layer.head_size)

    inputs = [packed(query), packed(key), packed(value)]
    inputs += [sinks.to(value.dtype) for sinks in _sinks(options)]
    output = torch.onnx.ops.symbolic(
        f"twostroke::{OPAQUE_ATTENTION}", inputs, {"layer": index}, dtype=value.dtype, shape=inputs[0].shape, version=1
    ).reshape(query.shape[0], query.shape[2], layer.heads, layer.head_size)
    return output[..., : value.shape[3]] if value.shape[3] < layer.head_size else output
