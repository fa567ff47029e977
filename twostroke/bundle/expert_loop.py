"""onnxruntime's MoE and QMoE have GEGLU and squared ReLU on CUDA only. On the CPU, such a node calls a function.

The function takes what the operator takes, and multiplies one chosen expert at a time. That copies the expert, so it is
slow, and the CPU kernels replace it. As in every bundle, each row has one expert.
"""

import onnx_ir as ir
from onnx_ir.tape import Tape

from twostroke.bundle.nodes import add_cast_to_fp32, add_int64

_DOMAIN = "twostroke"
_ACTIVATIONS = ("geglu", "relu2")


def is_looped(node: ir.Node) -> bool:
    return node.domain == _DOMAIN and node.op_type in ("MoE", "QMoE")


def loop_over_experts(model: ir.Model) -> None:
    """The rows must be fp32."""
    for node in model.graph:
        is_mixture = node.domain == "com.microsoft" and node.op_type in ("MoE", "QMoE")
        if is_mixture and node.attributes.get_string("activation_type") in _ACTIVATIONS:
            node.domain = _DOMAIN
            node.overload = f"bank{len(model.functions)}"
            function = _function(node, model.opset_imports[""])
            model.functions[function.identifier()] = function
            model.opset_imports[_DOMAIN] = 1


def _function(node: ir.Node, opset: int) -> ir.Function:
    inputs = [ir.Value(name=f"input{index}") for index in range(len(node.inputs))]
    rows, route = inputs[:2]
    tape = Tape()
    expert_of_row = tape.op("ArgMax", [route], {"axis": 1, "keepdims": 0})
    used = tape.op("Unique", [expert_of_row])

    turn = ir.val("turn", ir.DataType.INT64, [])
    go_on = ir.val("go_on", ir.DataType.BOOL, [])
    before = ir.val("before", ir.DataType.FLOAT)
    body = Tape()
    expert = body.op("Gather", [used, turn])
    places = body.op("Transpose", [body.op("NonZero", [body.op("Equal", [expert_of_row, expert])])])
    result = _Expert(body, node, inputs, expert).run(body.op("GatherND", [rows, places]))
    outputs = [body.op("Identity", [go_on]), body.op("ScatterND", [before, places, result])]
    outputs[0].type = go_on.type
    outputs[1].type = before.type
    one_expert = ir.Graph([turn, go_on, before], outputs, nodes=body.nodes, name="one_expert")
    for index, each in enumerate(one_expert):  # they must differ from the names outside it
        each.outputs[0].name = f"inside{index}"

    output = tape.op("Loop", [tape.op("Size", [used]), None, rows], {"body": one_expert})
    graph = ir.Graph(inputs, [output], nodes=tape.nodes, opset_imports={"": opset, "com.microsoft": 1})
    attributes = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
    return ir.Function(_DOMAIN, node.op_type, node.overload, graph=graph, attributes=attributes)


class _Expert:
    """Adds one expert's nodes to the tape. `inputs` are the function's names for the node's."""

    def __init__(self, tape: Tape, node: ir.Node, inputs: list[ir.Value], expert: ir.Value) -> None:
        self._tape = tape
        self._node = node
        self._inputs = inputs
        self._expert = expert

    def run(self, rows: ir.Value) -> ir.Value:
        op = self._tape.op
        sums = self._product(rows, position=2)
        if self._node.attributes.get_string("activation_type") == "relu2":
            positive = op("Relu", [sums])
            activated = op("Mul", [positive, positive])
        else:
            pairs = op("Reshape", [sums, add_int64(self._tape, [0, -1, 2])])
            gate = op("Gather", [pairs, add_int64(self._tape, 0)], {"axis": 2})
            up = op("Gather", [pairs, add_int64(self._tape, 1)], {"axis": 2})
            activated = op("Mul", [op("Gelu", [gate], {"approximate": "tanh"}), up])
        return self._product(activated, position=5 if self._node.op_type == "QMoE" else 4)

    def _product(self, rows: ir.Value, position: int) -> ir.Value:
        """The weights are that input. Any scales come next, and then any bias."""
        op = self._tape.op
        if self._node.op_type == "QMoE":
            sums = self._quantized_product(rows, position)
            bias = position + 2
        else:
            sums = op("Gemm", [rows, self._widened(position)], {"transB": 1})
            bias = position + 1
        has_bias = bias < len(self._node.inputs) and self._node.inputs[bias] is not None
        return op("Add", [sums, self._widened(bias)]) if has_bias else sums

    def _quantized_product(self, rows: ir.Value, position: int) -> ir.Value:
        op = self._tape.op
        scales = self._node.inputs[position + 1]
        assert scales is not None
        assert scales.const_value is not None
        _, outputs, blocks = scales.const_value.shape.numpy()
        bits = self._node.attributes["expert_weight_bits"].as_int()
        block = self._node.attributes["block_size"].as_int()
        own = op("Gather", [self._inputs[position], self._expert])
        levels = op("Reshape", [own, add_int64(self._tape, [outputs, blocks, -1])])
        attributes = {"K": blocks * block, "N": outputs, "bits": bits, "block_size": block}
        return op("MatMulNBits", [rows, levels, self._widened(position + 1)], attributes, domain="com.microsoft")

    def _widened(self, position: int) -> ir.Value:
        own = self._tape.op("Gather", [self._inputs[position], self._expert])
        return add_cast_to_fp32(self._tape, own)
