"""The attention plugins, without sinks and with them. cpp/attention.h is their twin."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from twostroke.plugins.binding import Attention, Kernels
from twostroke.plugins.operation import Launch, Operation, Shape

# Inputs. Without a cache, a node has the first four and one output. Sinks, if it has them, follow its last.
QUERY, KEY, VALUE, QUERY_OFFSETS, PAST_KEY, PAST_VALUE, CACHED_LENGTHS, PAGE_TABLE = range(8)


class AttentionOperation(Operation):
    name = "TwostrokeAttention"
    has_sinks: ClassVar = False
    fields: ClassVar = {
        "scale": np.float32,
        "window": np.int32,
        "softcap": np.float32,
        "causal": np.int32,
        "cached": np.int32,
    }

    @property
    def output_count(self) -> int:
        return 3 if self.settings["cached"] else 1

    def is_int32(self, position: int) -> bool:
        return position in (QUERY_OFFSETS, CACHED_LENGTHS, PAGE_TABLE)

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        return [shapes[position] for position in (QUERY, PAST_KEY, PAST_VALUE)[: self.output_count]]

    def workspace_bytes(self, kernels: Kernels, dtype: int, greatest: list[Shape]) -> int:
        _, heads, head_size = greatest[QUERY]
        return kernels.attention_workspace(greatest[QUERY_OFFSETS][0] - 1, heads, head_size)

    def enqueue(self, kernels: Kernels, launch: Launch) -> None:
        shapes = launch.shapes
        call = Attention(
            query=launch.inputs[QUERY],
            key=launch.inputs[KEY],
            value=launch.inputs[VALUE],
            query_offsets=launch.inputs[QUERY_OFFSETS],
            output=launch.outputs[0],
            workspace=launch.workspace,
            dtype=launch.dtype,
            sequences=shapes[QUERY_OFFSETS][0] - 1,
            kv_heads=shapes[KEY][1],
            **{name: self.settings[name] for name in ("scale", "window", "softcap", "causal")},
        )
        call.tokens, call.heads, call.head_size = shapes[QUERY]
        if self.has_sinks:
            call.sinks = launch.inputs[-1]
        if self.settings["cached"]:
            call.key_cache, call.value_cache = launch.outputs[1:]
            call.cached_lengths = launch.inputs[CACHED_LENGTHS]
            call.page_table = launch.inputs[PAGE_TABLE]
            call.page_size = shapes[PAST_KEY][1]
            call.table_width = shapes[PAGE_TABLE][1]
            launch.carry_over(PAST_KEY, output=1)
            launch.carry_over(PAST_VALUE, output=2)
        kernels.launch(call, launch.stream)


class SinkAttentionOperation(AttentionOperation):
    """An op of its own, since one model may have both kinds of layer, and each kind needs its own definition."""

    name = "TwostrokeSinkAttention"
    has_sinks: ClassVar = True
