"""What is traced in place of the torch functions whose own trace or conversion holds only for some inputs.

The reference outputs come from torch's own functions, so the self-check covers these. Each takes the arguments of the
function that it stands in for, and returns NotImplemented where that function will do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from twostroke.exporter.stand_ins import attention, bags, pooling, recurrent

_STAND_INS: dict[object, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: attention.attention,
    functional.embedding_bag: bags.embedding_bag,
    functional.max_pool1d: pooling.max_pool1d,
    functional.adaptive_avg_pool1d: partial(pooling.adaptive_average, 1),
    functional.adaptive_avg_pool2d: partial(pooling.adaptive_average, 2),
    functional.adaptive_avg_pool3d: partial(pooling.adaptive_average, 3),
    functional.adaptive_max_pool1d: partial(pooling.adaptive_maximum, 1),
    functional.adaptive_max_pool2d: partial(pooling.adaptive_maximum, 2),
    functional.adaptive_max_pool3d: partial(pooling.adaptive_maximum, 3),
    torch.lstm: partial(recurrent.run_layers, recurrent.LSTM),
    torch.gru: partial(recurrent.run_layers, recurrent.GRU),
    torch.rnn_tanh: partial(recurrent.run_layers, recurrent.RNN_TANH),
    torch.rnn_relu: partial(recurrent.run_layers, recurrent.RNN_RELU),
    torch._pack_padded_sequence: recurrent.refuse_packing,
}
_CALLERS = (functional.multi_head_attention_forward, functional.interpolate)  # of the functions above


class StandIns(TorchFunctionMode):
    """Active in this thread, within a `with` block."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CALLERS:
            with self:  # a mode does not otherwise see the calls within a call
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if func in _STAND_INS:
            result = _STAND_INS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)
