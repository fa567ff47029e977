"""Replaces a prepared trace's weights with rounded ones, and its products with the nodes that read those."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from twostroke.bundle import names
from twostroke.bundle.manifest import DecoderManifest, Manifest, Scheme
from twostroke.exporter.graphs import Job
from twostroke.exporter.ops import Ops, dims, replace
from twostroke.exporter.products import Product
from twostroke.exporter.quantize import rounding
from twostroke.exporter.quantize.budget import choose_for_8_bits
from twostroke.exporter.quantize.calibrate import Calibration
from twostroke.exporter.quantize.experts import find_banks, round_bank, substitute_bank
from twostroke.exporter.quantize.forms import Arrays, Matrix, grid_for
from twostroke.exporter.quantize.gates import set_gates_apart
from twostroke.exporter.source import TORCH_DTYPES
from twostroke.exporter.weights import write_weights

_SIZE_LIMIT = 0.215  # of the fp32 bytes: how far int4 may grow by giving sensitive matrices 8 bits
_PADDING = 64  # the most bytes that follow a tensor in the weights file
_AIM = {"generation": 0.04, "encoding": 0.02}  # for the estimated loss, which feedback then lowers further
_SMALL_TABLE = 0.02  # of all weights. Position tables are below it: they gain little, and have outliers.


@dataclass
class _Weight:
    """A matrix that products read, or a table that is looked up, or a tied head, which is both."""

    name: str
    tensor: ir.TensorProtocol
    modules: list[str]  # whose outputs its columns give; none for a table
    by_output: bool  # whether it is stored as [outputs, inputs]
    is_table: bool
    bits: int = 8
    is_head: bool = False

    def matrix(self) -> torch.Tensor:
        matrix = torch.from_numpy(self.tensor.numpy().astype(np.float32))
        return matrix.T.contiguous() if self.by_output else matrix

    @property
    def width(self) -> int:
        return int(self.tensor.shape.numpy()[1 if self.by_output else 0])


def quantize_trace(traced: ir.Model, manifest: Manifest, scheme: Scheme, calibration: Calibration, job: Job) -> float:
    """Writes the weights file again. Returns its size as a share of the same weights' in fp32."""
    graph = traced.graph
    total = sum(each.size for each in _tensors(graph))
    gates = {matrix.name for matrix in set_gates_apart(graph)}
    tensors = _tensors(graph)
    weights = [each for each in _find(graph, calibration, manifest, total) if each.name not in gates]
    weights = [each for each in weights if grid_for(job.target, 8, each.width)]
    arrays: Arrays = {}
    banks = [each for each in find_banks(graph, int(scheme[-1]), job) if each.module in calibration.routes]
    for index, bank in enumerate(banks):
        if not index or job.progress.silence > 10:
            job.progress(f"rounding bank {index + 1} of {len(banks)} of experts")
        arrays |= round_bank(bank, calibration, job)
    if len(banks) < len(calibration.routes):
        job.progress.warn("experts stay unquantized where 32 does not divide their sizes, or every token uses them all")
    if scheme == "int4":
        job.progress("measuring which matrices need 8 bits")
        others = sum(each.nbytes for each in tensors) + sum(each.nbytes for each in arrays.values())
        others -= sum(each.tensor.nbytes for each in weights) + sum(each.unrounded_bytes for each in banks)
        others += _PADDING * (len(tensors) + len(arrays) + 2 * len(weights))
        _choose_bits(weights, calibration, _SIZE_LIMIT * 4 * total - others, _AIM[manifest.task], job)

    forms = {}
    for index, weight in enumerate(weights):
        if not index or job.progress.silence > 10:
            job.progress(f"rounding matrix {index + 1} of {len(weights)}")
        forms[weight.name] = _round(weight, calibration, job, arrays)
    stored = {name: ir.val(name, const_value=ir.Tensor(array, name=name)) for name, array in arrays.items()}
    for value in stored.values():
        graph.register_initializer(value)
    for weight in weights:
        _substitute(graph, weight, forms[weight.name], stored)
    for bank in banks:
        substitute_bank(graph, bank, stored)
    graph.sort()
    RemoveUnusedNodesPass()(traced)
    write_weights(graph, job.folder, merge_equal=False)
    return Path(job.folder, names.WEIGHTS).stat().st_size / (4 * total)


def _tensors(graph: ir.Graph) -> list[ir.TensorProtocol]:
    return [value.const_value for value in graph.initializers.values() if value.const_value is not None]


def _find(graph: ir.Graph, calibration: Calibration, manifest: Manifest, total: int) -> list[_Weight]:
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
        weight = _Weight(name, value.const_value, modules if products else [], layouts.pop(), bool(lookups))
        outputs = value.const_value.size // weight.width
        weight.is_head = bool(products) and isinstance(manifest, DecoderManifest) and outputs >= manifest.vocab_size
        if products:
            is_worth_rounding = modules[0] in calibration.inputs and outputs >= 32
        else:
            is_worth_rounding = value.const_value.size > _SMALL_TABLE * total
        if is_worth_rounding:
            found.append(weight)
    return found


def _problem(
    weight: _Weight, calibration: Calibration, job: Job
) -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """The matrix to round, its inputs, and any exact vectors that go with it."""
    matrix, inputs = weight.matrix(), torch.cat(calibration.inputs[weight.modules[0]]).float()
    exact, dtype = {}, TORCH_DTYPES[job.dtype]
    if weight.is_head:  # its input has a few huge, nearly constant features. Their means go into an exact bias.
        exact["mean"] = inputs.mean(0).to(dtype).float()
        exact["bias"], inputs = exact["mean"] @ matrix, inputs - exact["mean"]
    # A block has one scale, on either side of the product, so a large feature drowns its neighbours. Giving the
    # weights half of each feature's size evens both sides out (as SmoothQuant and AWQ do).
    sizes = [each.square().mean(axis).sqrt() for each, axis in ((inputs, 0), (matrix, 1))]
    of_inputs, of_weights = ((each / each.median()).nan_to_num(1, 1).clamp(0.1, 100) for each in sizes)
    exact["shrink"] = (of_weights / of_inputs).sqrt().to(dtype).float()
    return matrix.div_(exact["shrink"][:, None]), inputs * exact["shrink"], exact


def _choose_bits(weights: list[_Weight], calibration: Calibration, most_bytes: float, aim: float, job: Job) -> None:
    """4 bits for every product, then 8 again for those that lose the most for their size, until the loss is small."""
    losses = {}
    for weight in weights:
        grid = grid_for(job.target, 4, weight.width)
        can_look_up = not weight.is_table or job.target.fused_operators
        if grid and can_look_up and weight.modules and set(weight.modules) <= calibration.weights.keys():
            matrix, inputs, _ = _problem(weight, calibration, job)
            _, errors = rounding.search_scales(matrix, grid, inputs.square().mean(0), torch.float32)
            weight.bits = 4
            losses[weight.name] = 0.5 * float(
                errors @ torch.cat([calibration.weights[each] for each in weight.modules])
            )

    def size(weight: _Weight, bits: int) -> float:
        grid = grid_for(job.target, bits, weight.width)
        assert grid is not None
        itemsize = weight.tensor.dtype.itemsize
        exact = 2 * weight.width + weight.tensor.size // weight.width if weight.is_head else weight.width
        return weight.tensor.size * (bits / 8 + itemsize / grid.block) + exact * itemsize

    room = most_bytes - sum(size(each, each.bits) for each in weights)
    costs = {each.name: size(each, 8) - size(each, 4) for each in weights if each.bits == 4}
    chosen = choose_for_8_bits(losses, costs, room, aim)
    for weight in weights:
        if weight.name in chosen:
            weight.bits = 8


def _round(weight: _Weight, calibration: Calibration, job: Job, arrays: Arrays) -> Matrix:
    grid, dtype = grid_for(job.target, weight.bits, weight.width), weight.tensor.dtype
    assert grid is not None
    matrix, inputs, exact = _problem(weight, calibration, job) if weight.modules else (weight.matrix(), None, {})
    form = Matrix(weight.name, rounding.round_matrix(matrix, grid, inputs, TORCH_DTYPES[job.dtype]), job.target, dtype)
    arrays |= form.arrays | {f"{weight.name}.{name}": x.numpy().astype(dtype.numpy()) for name, x in exact.items()}
    return form


def _substitute(graph: ir.Graph, weight: _Weight, form: Matrix, stored: dict[str, ir.Value]) -> None:
    value = graph.initializers.pop(weight.name)
    mean, shrink, bias = (stored.get(f"{weight.name}.{name}") for name in ("mean", "shrink", "bias"))
    for node in value.consumers():
        ops = Ops(graph, node)
        product = Product.of(node)
        if product:
            rows = ops.Sub(product.rows, mean) if mean else product.rows
            result = form.multiply(ops, ops.Mul(rows, shrink), stored)
            for addend in filter(None, (bias, product.bias)):
                result = form.add_bias(ops, result, addend)
        else:  # a Gather
            ids = node.inputs[1]
            assert ids is not None
            result = form.look_up(ops, ids, stored)
            if shrink:
                result = ops.Mul(result, shrink)
        replace(node, result)
