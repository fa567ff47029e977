"""What a 16-bit graph means on a CPU, which has few 16-bit kernels: the same weights, computed with in fp32."""

import numpy as np
import onnx_ir as ir

from twostroke.bundle.expert_loop import is_looped, loop_over_experts
from twostroke.bundle.nodes import NARROW_TYPES


def widen(model: ir.Model) -> None:
    """Makes every 16-bit tensor fp32, caches included. Initializers stay as they are stored, behind a Cast."""
    graph = model.graph
    for value in graph.inputs:
        _widen_value(value)
    for node in graph.all_nodes():
        for value in node.outputs:
            _widen_value(value)
        for name, attribute in list(node.attributes.items()):
            if node.op_type == "Cast" and name == "to" and attribute.value in NARROW_TYPES:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in NARROW_TYPES:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32)))

    loop_over_experts(model)
    # Each reader gets a Cast of its own, so that a session which does not fold them can hold one at a time.
    for node in list(graph):
        if node.op_type == "TwostrokeExperts" or is_looped(node):  # they widen only the chosen experts, one at a time
            continue
        for index, stored in enumerate(node.inputs):
            if stored is None or not stored.is_initializer() or stored.dtype not in NARROW_TYPES:
                continue
            if node.op_type == "Gather":  # an embedding: widen the rows that were picked, not the table
                _widen_picked_rows(node, stored)
            else:
                cast = _cast(stored, f"{node.outputs[0].name}.input{index}.fp32", node)
                graph.insert_before(node, cast)
                node.replace_input_with(index, cast.outputs[0])


def _widen_picked_rows(gather: ir.Node, table: ir.Value) -> None:
    """The Cast's output takes the rows' name, since they may be one of the graph's outputs."""
    assert gather.graph is not None
    picked = gather.outputs[0]
    name = picked.name or ""
    picked.name = f"{name}.stored"
    picked.type = table.type
    cast = _cast(picked, name, gather)
    cast.name = f"{name}.fp32"
    gather.graph.insert_after(gather, cast)
    picked.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
    cast.replace_input_with(0, picked)


def _widen_value(value: ir.Value) -> None:
    if value.dtype in NARROW_TYPES:
        value.type = ir.TensorType(ir.DataType.FLOAT)


def _cast(value: ir.Value, name: str, like: ir.Node) -> ir.Node:
    output = ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT), shape=value.shape)
    return ir.node(
        "Cast",
        [value],
        {"to": ir.DataType.FLOAT},
        outputs=[output],
        name=name,
        metadata_props=dict(like.metadata_props),
    )
