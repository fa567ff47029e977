"""Our side of the recurrent layers that transformers names as replaceable. Each is made of two operations."""

from collections.abc import Callable
from functools import partial
from itertools import count
from types import MethodType
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from twostroke.errors import UnsupportedModelError

OPAQUE_CONVOLUTION = "CausalConvolution"
OPAQUE_SCAN = "Scan"


class Convolution(NamedTuple):
    """Over each channel alone, and back in time only."""

    rows: torch.Tensor  # [tokens, channels]
    weight: torch.Tensor  # [channels, 1, width]
    bias: torch.Tensor | None
    silu: bool
    dilation: int


class Scan(NamedTuple):
    """Linear attention. At each token a head's state decays, gains the key times the value, and answers the query."""

    query: torch.Tensor  # [tokens, key heads, key size]
    key: torch.Tensor
    value: torch.Tensor  # [tokens, heads, value size]
    decay: torch.Tensor  # its logarithm, in fp32: [tokens, heads], or [tokens, heads, key size]
    beta: torch.Tensor | None  # [tokens, heads] in fp32. With it, the state learns by the delta rule, at this rate.
    scale: float
    normalize: bool  # whether queries and keys are first given a length of 1


class Mixers(Protocol):
    def convolve(self, call: Convolution) -> torch.Tensor:
        """[tokens, channels]"""

    def scan(self, call: Scan) -> torch.Tensor:
        """[tokens, heads, value size]"""


def swap_mixers(model: torch.nn.Module, mixers: Mixers) -> None:
    """A layer that this misses still mixes tokens, which the probe refuses.

    `kernels.kernelize` does the same, but also resets every other replaceable layer, and configures the root logger.
    """
    for module in model.modules():
        for function in getattr(module, "_kernel_funcs", {}).values():
            if function.kernel_layer_name in _LAYERS:
                function.forward = _as_method(partial(_LAYERS[function.kernel_layer_name], mixers), function)


def first_scan(model: torch.nn.Module) -> str | None:
    """The path of the first layer that is linear attention or a state-space layer."""
    for path, module in model.named_modules():
        for function in getattr(module, "_kernel_funcs", {}).values():
            if _LAYERS.get(function.kernel_layer_name) not in (None, _causal_convolution):
                return str(path)
    return None


class OpaqueMixers:
    """One node for each operation. `layer` numbers the nodes, and `entry` is the shape of a sequence's state."""

    def __init__(self) -> None:
        self._layers = count()

    def convolve(self, call: Convolution) -> torch.Tensor:
        channels, _, width = call.weight.shape
        inputs = [call.rows, call.weight, call.bias]
        attributes = {"silu": int(call.silu), "dilation": call.dilation}
        return self._node(OPAQUE_CONVOLUTION, inputs, attributes, [channels, (width - 1) * call.dilation], call.rows)

    def scan(self, call: Scan) -> torch.Tensor:
        inputs = [call.query, call.key, call.value, call.decay, call.beta]
        attributes = {"scale": call.scale, "normalize": int(call.normalize), "by_channel": int(call.decay.ndim == 3)}
        return self._node(OPAQUE_SCAN, inputs, attributes, [*call.value.shape[1:], call.key.shape[2]], call.value)

    def _node(
        self, name: str, inputs: list[Any], attributes: dict[str, Any], entry: list[int], like: torch.Tensor
    ) -> torch.Tensor:
        attributes = {**attributes, "layer": next(self._layers), "entry": entry}
        given = [each for each in inputs if each is not None]  # only the last is optional
        return torch.onnx.ops.symbolic(
            f"twostroke::{name}", given, attributes, dtype=like.dtype, shape=like.shape, version=1
        )


def _as_method(function: Callable[..., Any], owner: object) -> MethodType:
    return MethodType(lambda _owner, *arguments, **named: function(*arguments, **named), owner)


def _only(batch: torch.Tensor) -> torch.Tensor:
    if batch.shape[0] != 1:
        raise UnsupportedModelError("it runs a recurrent layer over something other than its tokens")
    return batch.squeeze(0)


def _causal_convolution(
    mixers: Mixers,
    conv1d: torch.nn.Conv1d,
    hidden_states: torch.Tensor,  # [1, channels, tokens]
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **_: Any,
) -> torch.Tensor:
    if conv1d.weight.shape[2] < 2:
        raise UnsupportedModelError("it has a causal convolution of width 1")
    silu = activation in ("silu", "swish")
    rows = _only(hidden_states.transpose(1, 2)).to(conv1d.weight.dtype)
    rows = mixers.convolve(Convolution(rows, conv1d.weight, conv1d.bias, silu, dilation))
    if activation is not None and not silu:
        rows = ACT2FN[activation](rows)
    return rows.to(hidden_states.dtype).unsqueeze(0).transpose(1, 2)


def _delta_rule(
    mixers: Mixers,
    query: torch.Tensor,  # [1, tokens, key heads, key size]
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    chunk_size: int = 64,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if initial_state is not None:
        raise UnsupportedModelError("it starts a recurrent layer from a state of its own")
    call = Scan(
        query=_only(query),
        key=_only(key).to(query.dtype),
        value=_only(value).to(query.dtype),
        decay=_only(g).float(),
        beta=_only(beta).float(),
        scale=query.shape[-1] ** -0.5,
        normalize=use_qk_l2norm_in_kernel,
    )
    return mixers.scan(call).unsqueeze(0), None


def _scan_by_head(
    mixers: Mixers,
    module: Any,
    hidden_states: torch.Tensor,  # [1, tokens, heads * head size]
    keys: torch.Tensor,  # [1, tokens, groups * state size]
    queries: torch.Tensor,
    steps: torch.Tensor,  # [1, tokens, heads]
    cache: None,
    **_: Any,
) -> torch.Tensor:
    """Mamba-2's state-space layer, which has one decay for each head."""
    inputs = _only(hidden_states).float().unflatten(1, (module.num_heads, module.head_dim))
    steps = functional.softplus(_only(steps).float() + module.dt_bias.float()).clamp(*module.time_step_limit)
    groups = (module.n_groups, module.ssm_state_size)
    call = Scan(
        query=_only(queries).float().unflatten(1, groups),
        key=_only(keys).float().unflatten(1, groups),
        value=inputs * steps.unsqueeze(2),
        decay=-module.A_log.float().exp() * steps,
        beta=None,
        scale=1.0,
        normalize=False,
    )
    outputs: torch.Tensor = mixers.scan(call) + inputs * module.D.float().unsqueeze(1)
    return outputs.flatten(1).unsqueeze(0)


def _scan_by_channel(
    mixers: Mixers,
    module: Any,
    hidden_states: torch.Tensor,  # [1, channels, tokens]
    steps: torch.Tensor,  # [1, channels, tokens]
    keys: torch.Tensor,  # [1, tokens, state size]
    queries: torch.Tensor,
    gate: torch.Tensor,  # [1, channels, tokens]
    cache: None,
    **_: Any,
) -> torch.Tensor:
    """Mamba's, in which each channel is a head with one value, and each number of its state has its own decay."""
    inputs = _only(hidden_states.transpose(1, 2)).float()
    steps = _only(steps.transpose(1, 2)).float()
    if module.dt_proj.bias is not None:
        steps = steps + module.dt_proj.bias.float()
    steps = functional.softplus(steps)
    call = Scan(
        query=_only(queries).float().unsqueeze(1),
        key=_only(keys).float().unsqueeze(1),
        value=(inputs * steps).unsqueeze(2),
        decay=-module.A_log.float().exp() * steps.unsqueeze(2),
        beta=None,
        scale=1.0,
        normalize=False,
    )
    outputs: torch.Tensor = mixers.scan(call).squeeze(2) + inputs * module.D.float()
    outputs = outputs * functional.silu(_only(gate.transpose(1, 2)).float())
    return outputs.to(hidden_states.dtype).unsqueeze(0).transpose(1, 2)


_LAYERS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _causal_convolution,
    "chunk_gated_delta_rule": _delta_rule,
    "chunk_kda": _delta_rule,
    "mamba2_scan_forward": _scan_by_head,
    "mamba_scan_forward": _scan_by_channel,
}
