"""Joins the kernels' nodes into chains, each of which onnxruntime runs as one node. src/chain.h says why."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from twostroke.cpu_kernels import DOMAIN
from twostroke.cpu_kernels.nodes import successor

# The position of an operator's first past. Each of its outputs after the first is a past, updated in place.
_FIRST_PAST = {"Attention": 6, "Convolution": 4, "DeltaRule": 4}
_MOST_AXES = 8  # as in src/chain.h


def chained(graph: bytes) -> bytes:
    """Of a rewritten graph. The state that its chains update in place is no longer among its outputs."""
    model = ir.serde.deserialize_model(onnx.load_from_string(graph))
    for links in _groups(model.graph):
        _join(model.graph, links)
    model.graph.sort()
    return bytes(ir.to_proto(model).SerializeToString())


def _groups(graph: ir.Graph) -> list[list[ir.Node]]:
    """The kernels' nodes, in groups that no path leaves and then enters again.

    Groups are at the odd stages, and the other nodes at the even ones. Each node takes the earliest stage that it can.
    """
    stages: dict[ir.Node | None, int] = {}
    groups: dict[int, list[ir.Node]] = {}
    for node in graph:
        stage = max((stages.get(value.producer(), 0) for value in _all_inputs(node)), default=0)
        is_link = _is_link(node)
        if stage % 2 != is_link:
            stage += 1
        stages[node] = stage
        if is_link:
            groups.setdefault(stage, []).append(node)
    return list(groups.values())


def _is_link(node: ir.Node) -> bool:
    return node.domain == DOMAIN and len(node.outputs[0].shape or ()) <= _MOST_AXES


def _all_inputs(node: ir.Node) -> Iterator[ir.Value]:
    """With those of the nodes in its subgraphs, as a Loop has."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph():
                yield from _all_inputs(inner)


def _join(graph: ir.Graph, links: list[ir.Node]) -> None:
    members = set(links)
    read = dict.fromkeys(value for link in links for value in _all_inputs(link))
    inputs = [value for value in read if value.producer() not in members]
    pasts = {present: past for link in links for present, past in _states(link)}
    written = [value for link in links for value in link.outputs if value not in pasts]
    outputs = [value for value in written if value.is_graph_output() or not members.issuperset(value.consumers())]
    numbers = {value: number for number, value in enumerate(dict.fromkeys([*inputs, *outputs, *written]))}

    counts = {"inputs": len(inputs), "outputs": len(outputs), "values": len(numbers), "links": len(links)}
    attributes = [ir.AttrInt64(name, count) for name, count in counts.items()]
    for index, link in enumerate(links):
        own = [
            ir.AttrString("op_type", link.op_type),
            ir.AttrInt64s("inputs", [numbers[value] for value in _all_inputs(link)]),
            ir.AttrInt64s("outputs", [numbers[pasts.get(value, value)] for value in link.outputs]),
            *link.attributes.values(),
        ]
        attributes += [ir.Attr(f"{index}:{each.name}", each.type, each.value) for each in own]

    fresh = [successor(each) for each in outputs]
    graph.append(ir.Node(DOMAIN, "Chain", inputs, attributes, outputs=fresh))
    for present in pasts:
        graph.outputs.remove(present)
    ir.convenience.replace_all_uses_with(outputs, fresh, replace_graph_outputs=True)
    graph.remove(links, safe=True)


def _states(link: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each present, and the past that it overwrites."""
    if link.op_type in _FIRST_PAST:
        pasts = list(_all_inputs(link))[_FIRST_PAST[link.op_type] :]
        yield from zip(link.outputs[1:], pasts, strict=False)
