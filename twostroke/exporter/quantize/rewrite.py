"""Replaces a prepared trace's weights with rounded ones, and its products with the nodes that read those."""

from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from twostroke.bundle import names
from twostroke.bundle.manifest import Manifest, Scheme
from twostroke.exporter.graphs import Job
from twostroke.exporter.ops import Ops, replace
from twostroke.exporter.products import Product
from twostroke.exporter.quantize.budget import choose_for_8_bits
from twostroke.exporter.quantize.calibrate import Calibration
from twostroke.exporter.quantize.experts import find_banks, substitute_bank
from twostroke.exporter.quantize.forms import Matrix, grid_for
from twostroke.exporter.quantize.gates import set_gates_apart
from twostroke.exporter.quantize.matrices import Weight, find_weights
from twostroke.exporter.quantize.rounder import Rounder
from twostroke.exporter.weights import write_weights

_SIZE_LIMIT = 0.215  # of the fp32 bytes: how far int4 may grow by giving sensitive matrices 8 bits
_PADDING = 64  # the most bytes that follow a tensor in the weights file
_AIM = {"generation": 0.04, "encoding": 0.02}  # for the estimated loss, which feedback then lowers further


def quantize_trace(traced: ir.Model, manifest: Manifest, scheme: Scheme, calibration: Calibration, job: Job) -> float:
    """Writes the weights file again. Returns its size as a share of the same weights' in fp32."""
    graph = traced.graph
    total = sum(each.size for each in _tensors(graph))
    gates = {matrix.name for matrix in set_gates_apart(graph)}
    tensors = _tensors(graph)
    weights = [each for each in find_weights(graph, calibration, manifest, total) if each.name not in gates]
    weights = [each for each in weights if grid_for(job.target, 8, each.width)]
    rounder = Rounder(calibration, job)
    stored = rounder.stored
    banks = [each for each in find_banks(graph, int(scheme[-1]), job) if each.module in calibration.routes]
    if banks:
        for bank in job.progress.track("rounding the experts", banks):
            rounder.round_bank(bank)
    if len(banks) < len(calibration.routes):
        job.progress.warn("experts stay unquantized where 32 does not divide their sizes, or every token uses them all")
    if scheme == "int4":
        others = sum(each.nbytes for each in tensors) + rounder.stored_bytes
        others -= sum(each.tensor.nbytes for each in weights) + sum(each.unrounded_bytes for each in banks)
        others += _PADDING * (len(tensors) + len(stored) + 2 * len(weights))
        losses = rounder.losses_at_4_bits(weights)
        _choose_bits(weights, losses, _SIZE_LIMIT * 4 * total - others, _AIM[manifest.task], job)

    forms = {each.name: rounder.round(each) for each in job.progress.track("rounding", weights, _effort)}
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


def _effort(weight: Weight) -> float:
    """Roughly, in passes over a weight. Feedback's products grow with the width."""
    return weight.tensor.size * (1 + weight.width / 1000 if weight.bits == 4 else 1)


def _choose_bits(weights: list[Weight], losses: dict[str, float], most_bytes: float, aim: float, job: Job) -> None:
    """4 bits for all in `losses`, then 8 again for those that lose the most for their size, until the sum is small."""
    for weight in weights:
        if weight.name in losses:
            weight.bits = 4

    def size(weight: Weight, bits: int) -> float:
        grid = weight.grid(job.target, bits)
        itemsize = weight.dtype.itemsize
        exact = 2 * weight.width + weight.tensor.size // weight.width if weight.is_head else weight.width
        return weight.tensor.size * (bits / 8 + itemsize / grid.block) + exact * itemsize

    room = most_bytes - sum(size(each, each.bits) for each in weights)
    costs = {each.name: size(each, 8) - size(each, 4) for each in weights if each.bits == 4}
    chosen = choose_for_8_bits(losses, costs, room, aim)
    for weight in weights:
        if weight.name in chosen:
            weight.bits = 8


def _substitute(graph: ir.Graph, weight: Weight, form: Matrix, stored: dict[str, ir.Value]) -> None:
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
