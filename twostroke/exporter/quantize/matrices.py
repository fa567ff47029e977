"""Which of a trace's weights are worth rounding, other than its experts."""

import json
from dataclasses import dataclass

import onnx_ir as ir
import torch

from twostroke.bundle.manifest import DecoderManifest, Manifest
from twostroke.bundle.targets import Target
from twostroke.exporter.ops import dims
from twostroke.exporter.products import Product
from twostroke.exporter.quantize.calibrate import Calibration
from twostroke.exporter.quantize.forms import grid_for
from twostroke.exporter.quantize.rounding import Grid
from twostroke.exporter.quantize.scratch import read_weight

_SMALL_TABLE = 0.02  # of all weights. Position tables are below it: they gain little, and have outliers.


@dataclass
class Weight:
    """A matrix that products read, or a table that is looked up, or a tied head, which is both."""

    name: str
    tensor: ir.TensorProtocol
    dtype: ir.DataType  # what the graph computes in. The tensor may be stored in a narrower one.
    modules: list[str]  # whose outputs its columns give; none for a table
    by_output: bool  # whether it is stored as [outputs, inputs]
    is_table: bool
    bits: int = 8
    is_head: bool = False

    def matrix(self) -> torch.Tensor:
        """[inputs, outputs]"""
        matrix = read_weight(self.tensor)
        return matrix.T if self.by_output else matrix

    @property
    def width(self) -> int:
        return int(self.tensor.shape.numpy()[1 if self.by_output else 0])

    def grid(self, target: Target, bits: int) -> Grid:
        grid = grid_for(target, bits, self.width)
        assert grid is not None
        return grid


def find_weights(graph: ir.Graph, calibration: Calibration, manifest: Manifest, total: int) -> list[Weight]:
    """`total` is the number of all the graph's weights."""
    found = []
    for name, value in graph.initializers.items():
        if value.const_value is None or len(dims(value)) != 2 or not value.const_value.dtype.is_floating_point():
            continue
        readers = value.consumers()
        lookups = [node for node in readers if node.op_type == "Gather" and not node.attributes.get_int("axis")]
        products = [product for product in map(Product.of, readers) if product and product.matrix is value]
        layouts = {product.by_output for product in products} | ({True} if lookups else set())
        if len(lookups) + len(products) != len(value.uses()) or len(layouts) != 1:
            continue
        metadata = products[0].node.metadata_props if products else {}
        modules = [module for module, _ in json.loads(metadata.get("columns", "[]"))] or [metadata.get("module", "")]
        dtype = value.dtype or value.const_value.dtype
        weight = Weight(name, value.const_value, dtype, modules if products else [], layouts.pop(), bool(lookups))
        outputs = value.const_value.size // weight.width
        weight.is_head = bool(products) and isinstance(manifest, DecoderManifest) and outputs >= manifest.vocab_size
        if products:
            is_worth_rounding = modules[0] in calibration.inputs and outputs >= 32
        else:
            is_worth_rounding = value.const_value.size > _SMALL_TABLE * total
        if is_worth_rounding:
            found.append(weight)
    return found
