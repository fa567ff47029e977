"""Traces an encoder whole, attention included, so that its graph takes a padded batch: [sequences, length]."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.encoder_outputs import EncoderTrace, outputs_of
from twostroke.exporter.graphs import Job
from twostroke.exporter.length import Length
from twostroke.exporter.loading.kinds import takes
from twostroke.exporter.module_shapes import Shapes, trace_hints
from twostroke.exporter.padded_probe import padding_id, probe_padded
from twostroke.exporter.passes import masks
from twostroke.exporter.passes.rotary import broadcast_angles
from twostroke.exporter.stand_ins import StandIns
from twostroke.exporter.trace import capture, copy_to_trace, to_onnx

_TRACED_SHAPE = (3, 19)  # the check runs no batch of this shape
_AXES = ["sequences", "length"]


class _Encoder(torch.nn.Module):
    def __init__(self, model: PreTrainedModel, inputs: list[str]) -> None:
        super().__init__()
        self.model = copy_to_trace(model)
        self._inputs = inputs
        self._padding_id = padding_id(model)
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = {name: tensor.long() for name, tensor in zip(self._inputs, inputs, strict=True)}
        ids = given[names.INPUT_IDS]
        mask = given.get(names.ATTENTION_MASK)
        if mask is not None:
            ids = ids.masked_fill(mask == 0, self._padding_id)
        elif takes(self.model, "attention_mask"):
            mask = torch.ones_like(ids)
        with StandIns():
            outputs = outputs_of(self.model, ids, given.get(names.TOKEN_TYPE_IDS), given.get(names.POSITION_IDS), mask)
        return tuple(tensor.clone() for tensor in outputs.values())  # a tensor that is given twice would get one name


def trace(model: PreTrainedModel, has_types: bool, job: Job) -> EncoderTrace:
    fit = probe_padded(model)
    if not fit.takes_padding:
        job.progress("padding changes its answers, so only texts of one length will share a batch")
    wanted = {
        names.INPUT_IDS: True,
        names.ATTENTION_MASK: fit.takes_padding,
        names.POSITION_IDS: fit.takes_positions,
        names.TOKEN_TYPE_IDS: has_types,
    }
    inputs = [name for name, is_wanted in wanted.items() if is_wanted]
    example = dict.fromkeys(inputs, np.ones(_TRACED_SHAPE, np.int32))

    job.progress("tracing")
    program = capture(_Encoder(model, inputs), tuple(map(torch.tensor, example.values())), trace_hints(example, None))
    length = _length_of_one_path(Shapes(program, example, None), fit.length)
    traced = to_onnx(program, inputs, fit.outputs, job.target.opset, job.progress)
    broadcast_angles(traced.graph)
    masks.keep_finite(traced.graph, job.dtype)
    _name_the_edges(traced.graph)
    return EncoderTrace(traced, (), fit.padding_position, length)


def _length_of_one_path(shapes: Shapes, stated: Length) -> Length:
    """A Python branch on a size leaves only one of its sides in the trace."""
    sequences_axis, length_axis = shapes.by_input[names.INPUT_IDS]
    if isinstance(sequences_axis, int) or isinstance(length_axis, int):
        raise UnsupportedModelError("its trace holds for only one size of batch")

    def is_served(sizes: Mapping[str, int]) -> bool:
        return sizes.get(length_axis, 1) <= stated.tokens

    length = stated
    for sizes, place in shapes.frozen_branches(is_served):
        if list(sizes) != [length_axis] or sizes[length_axis] < _TRACED_SHAPE[1]:
            raise UnsupportedModelError(f"it takes another path for some sizes of batch (at {place})")
        length = length.at_most(sizes[length_axis] - 1, "past it, the model takes another path")
    return length


def _name_the_edges(graph: ir.Graph) -> None:
    """Also removes the inputs that the model ignores, as one with relative positions does position_ids."""
    for value in list(graph.inputs):
        if not value.uses():
            graph.inputs.remove(value)
    for value in graph.inputs:
        value.shape = ir.Shape(_AXES)
    for value in graph.outputs:
        assert value.shape is not None
        value.shape = ir.Shape([*_AXES[: len(value.shape) - 1], value.shape[-1]])
