"""A window on attention that is not causal, as a bias on the scores: onnxruntime's operator has no such setting."""

import numpy as np
import onnx_ir as ir

from twostroke.bundle.manifest import AttentionLayer
from twostroke.exporter.ops import Ops
from twostroke.exporter.passes.masks import mask_value


class WindowBiases:
    """Layers with the same window share one."""

    def __init__(self) -> None:
        self._by_window: dict[int, ir.Value] = {}

    def for_layer(self, ops: Ops, layer: AttentionLayer, query: ir.Value, dtype: ir.DataType | None) -> list[ir.Value]:
        """The inputs that it adds to the layer's node. `query` is padded: [sequences, length, width]."""
        if not layer.window:
            return []
        assert dtype is not None
        if layer.window not in self._by_window:
            self._by_window[layer.window] = _bias(ops, query, layer.window, dtype)
        return [self._by_window[layer.window]]


def _bias(ops: Ops, query: ir.Value, window: int, dtype: ir.DataType) -> ir.Value:
    """[1, 1, length, length]. A token sees those that are fewer than `window` away."""
    length = ops.Cast(ops.Squeeze(ops.Shape(query, start=1, end=2)), to=ir.DataType.INT32)
    keys = ops.Range(np.int32(0), length, np.int32(1))
    distances = ops.Abs(ops.Sub(ops.Unsqueeze(keys, [0, 1, 3]), keys))
    hidden = np.array(mask_value("fp16" if dtype == ir.DataType.FLOAT16 else "bf16"), dtype.numpy())
    return ops.Where(ops.Less(distances, np.int32(window)), np.zeros_like(hidden), hidden)
