"""How a rounded matrix is stored and multiplied on each target."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from twostroke.bundle.targets import Target
from twostroke.exporter.ops import Ops
from twostroke.exporter.quantize.rounding import Grid, Rounded

Arrays = dict[str, np.ndarray]

# TensorRT pads a matrix with an odd number of outputs, such as GPT-2's head, by dequantizing all of it at every step.
_OUTPUT_MULTIPLE = 8


def grid_for(target: Target, bits: int, width: int) -> Grid | None:
    """None if the target has no kernel for this many inputs."""
    if target.fused_operators:
        blocks = [64, 32]
    elif bits == 4:
        blocks = [64]
    else:
        blocks = [width]  # TensorRT takes 8 bits with one scale for each output
    signed_scales = target.fused_operators  # TensorRT takes only positive ones
    return next((Grid(bits, block, signed_scales) for block in blocks if width % block == 0), None)


def _for_onnxruntime(rounded: Rounded, dtype: ir.DataType) -> tuple[np.ndarray, np.ndarray]:
    """Unsigned levels, [outputs, blocks, bytes], and scales, [outputs, blocks]."""
    scales = rounded.scales.numpy().astype(dtype.numpy()).T
    levels: np.ndarray = rounded.levels.T.clone(memory_format=torch.contiguous_format).numpy().view(np.uint8)
    levels += 2 ** (rounded.grid.bits - 1)  # which wraps the negative ones around
    if rounded.grid.bits == 4:
        levels = levels[:, 0::2] | levels[:, 1::2] << 4
    return levels.reshape(*scales.shape, -1), scales


def _for_tensorrt(rounded: Rounded, dtype: ir.DataType, padding: int) -> tuple[np.ndarray, np.ndarray]:
    """Levels and scales, with `padding` more outputs. At 8 bits, they are [outputs, inputs] and [outputs]."""
    levels = rounded.levels.numpy()
    scales = rounded.scales.numpy().astype(dtype.numpy())
    if padding:
        levels = np.pad(levels, [(0, 0), (0, padding)])
        scales = np.pad(scales, [(0, 0), (0, padding)], mode="edge")
    if rounded.grid.bits == 4:
        return levels.astype(ml_dtypes.int4), scales
    return levels.T, scales[0]


class Matrix:
    """A rounded matrix's tensors, by name, and the nodes that read them."""

    def __init__(self, name: str, rounded: Rounded, target: Target, dtype: ir.DataType) -> None:
        self._name = name
        self._grid = rounded.grid
        self._dtype = dtype
        self._is_fused = target.fused_operators
        self._width, self._outputs = rounded.levels.shape
        self._padding = 0 if self._is_fused else -self._outputs % _OUTPUT_MULTIPLE
        if self._is_fused:
            levels, scales = _for_onnxruntime(rounded, dtype)
        else:
            levels, scales = _for_tensorrt(rounded, dtype, self._padding)
        self.arrays: Arrays = {
            f"{name}.levels": np.ascontiguousarray(levels),
            f"{name}.scales": np.ascontiguousarray(scales),
        }

    def multiply(self, ops: Ops, rows: ir.Value, stored: dict[str, ir.Value]) -> ir.Value:
        grid = self._grid
        levels = stored[f"{self._name}.levels"]
        scales = stored[f"{self._name}.scales"]
        if self._is_fused:
            # At accuracy level 4 the CPU rounds each block of each row to 8 bits, so no row affects another.
            attributes = {"K": self._width, "N": self._outputs, "bits": grid.bits, "block_size": grid.block}
            attributes["accuracy_level"] = 4
            return ops.node("MatMulNBits", [rows, levels, scales], attributes, "com.microsoft")[0]
        if grid.bits == 4:
            matrix = ops.DequantizeLinear(levels, scales, axis=0, block_size=grid.block)
        else:
            matrix = ops.Transpose(ops.DequantizeLinear(levels, scales, axis=0), perm=[1, 0])
        product = ops.MatMul(rows, matrix)
        return ops.Slice(product, [0], [self._outputs], [-1]) if self._padding else product

    def add_bias(self, ops: Ops, product: ir.Value, bias: ir.Value) -> ir.Value:
        if self._is_fused or self._grid.bits == 4:
            return ops.Add(product, bias)
        # TensorRT would fuse a plain bias and an activation with the product, in place of its DequantizeLinear.
        wide = [ops.Cast(each, to=ir.DataType.FLOAT) for each in (product, bias)]
        return ops.Cast(ops.Add(*wide), to=self._dtype)

    def look_up(self, ops: Ops, ids: ir.Value, stored: dict[str, ir.Value]) -> ir.Value:
        """An embedding: the weights of these outputs."""
        levels = stored[f"{self._name}.levels"]
        scales = stored[f"{self._name}.scales"]
        if not self._is_fused:  # TensorRT lets nothing but DequantizeLinear read them
            return ops.Gather(ops.DequantizeLinear(levels, scales, axis=0), ids)
        levels = ops.Cast(ops.Gather(levels, ids), to=self._dtype)
        if self._grid.bits == 4:  # two to a byte, the first in its low half
            sixteen = np.array(16, self._dtype.numpy())
            high = ops.Floor(ops.Div(levels, sixteen))
            pairs = (ops.Unsqueeze(each, [-1]) for each in (ops.Sub(levels, ops.Mul(high, sixteen)), high))
            shape = ops.Concat(ops.Shape(ids), [-1, self._grid.block], axis=0)
            levels = ops.Reshape(ops.Concat(*pairs, axis=-1), shape)
        levels = ops.Sub(levels, np.array(2 ** (self._grid.bits - 1), self._dtype.numpy()))
        rows = ops.Mul(levels, ops.Unsqueeze(ops.Gather(scales, ids), [-1]))
        return ops.Reshape(rows, ops.Concat(ops.Shape(ids), [self._width], axis=0))
