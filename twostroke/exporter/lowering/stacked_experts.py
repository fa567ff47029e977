"""The opaque node of a bank of experts, from when its weights are stacked for a target until its last lowering."""

from dataclasses import dataclass, fields

import onnx_ir as ir

from twostroke.exporter.banks.activation import Activation
from twostroke.exporter.experts import OPAQUE_EXPERTS
from twostroke.exporter.ops import dims, nodes_of


@dataclass(frozen=True)
class Stacked:
    """The node, and its inputs in order. Once it is quantized, the weights' last axis is packed."""

    node: ir.Node
    hidden: ir.Value  # [tokens, width]
    chosen: ir.Value  # [tokens, choices]
    gate_up: ir.Value  # [experts, 2 * inner, width], or [experts, inner, width] with no gate
    down: ir.Value  # [experts, width, inner]
    gate_up_bias: ir.Value | None = None
    down_bias: ir.Value | None = None
    gate_up_scales: ir.Value | None = None
    down_scales: ir.Value | None = None

    @property
    def activation(self) -> Activation:
        return Activation(*(self.node.attributes[field.name].value for field in fields(Activation)))

    @property
    def bits(self) -> int:
        return self.node.attributes.get_int("bits", 0)

    @property
    def block(self) -> int:
        return self.node.attributes.get_int("block", 0)

    @property
    def experts(self) -> int:
        return int(dims(self.down)[0])

    @property
    def width(self) -> int:
        return int(dims(self.down)[1])

    @property
    def inner(self) -> int:
        return int(dims(self.gate_up)[1]) // (2 if self.activation.is_gated else 1)

    @property
    def dtype(self) -> ir.DataType:
        dtype = (self.down_scales or self.down).dtype
        assert dtype is not None
        return dtype


def stacked_banks(graph: ir.Graph) -> list[Stacked]:
    banks = []
    for node in nodes_of(graph, OPAQUE_EXPERTS, "twostroke"):
        hidden, chosen, gate_up, down = filter(None, node.inputs[:4])
        banks.append(Stacked(node, hidden, chosen, gate_up, down, *node.inputs[4:]))
    return banks
