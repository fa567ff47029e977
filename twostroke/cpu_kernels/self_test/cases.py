"""What a known-answer test is made of. It is data, so that a host without Python can replay it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle import wire
from twostroke.bundle.wire import field
from twostroke.cpu_kernels import DOMAIN, OPERATIONS

Array = NDArray[Any]
Attributes = Mapping[str, int | float | str | list[int]]

TOLERANCE = 1e-5
ONNX_TYPES = {"float32": wire.FLOAT, "int32": wire.INT32, "int64": wire.INT64}
OUTPUT = "out"
_PERIOD = 1201  # of random inputs, so that their recording compresses. It is a prime, and no input has so many rows.


class Link(NamedTuple):
    """Its values are numbered as src/chain.h says."""

    op_type: str
    attributes: Attributes
    inputs: list[int]
    outputs: list[int]


class Step(NamedTuple):
    """One run. An input that the operator writes over is the same array in the next step."""

    inputs: Sequence[Array]
    expected: Array


class FinalState(NamedTuple):
    """What some rows of an input hold after the last step."""

    position: int  # among the inputs
    rows: list[int]
    expected: Array


class Case(NamedTuple):
    """A bundle's operators all run as links of a chain, so they are tested as links."""

    links: Sequence[Link]
    steps: Sequence[Step]
    weights: bytes = b""  # the file
    tolerance: float = TOLERANCE  # as a share of the largest expected value
    is_relative: bool = False  # then as a share of each expected value
    states: Sequence[FinalState] = ()

    def inputs(self) -> dict[str, int]:
        """Each one's type, by its name."""
        return {f"in{index}": ONNX_TYPES[array.dtype.name] for index, array in enumerate(self.steps[0].inputs)}

    def model(self) -> bytes:
        return _model(self.links, self.inputs())


Test = tuple[str, Callable[[], Iterable[Case]]]  # a name, and what makes its cases


def operator_case(
    op_type: str, attributes: Attributes, steps: Sequence[Step], weights: bytes = b"", in_place: Sequence[int] = ()
) -> Case:
    """Of one operator's first output. Its other outputs are written over the inputs `in_place`."""
    count = len(steps[0].inputs)
    return Case([Link(op_type, attributes, list(range(count)), [count, *in_place])], steps, weights)


def normal(*shape: int, seed: int = 0) -> Array:
    return np.resize(np.random.default_rng([seed, *shape]).standard_normal(_PERIOD, np.float32), shape)


def adding_input(position: int) -> list[int]:
    """A formula that adds one of the node's inputs to its argument."""
    return [OPERATIONS.index("input"), position, 0, OPERATIONS.index("Add"), 0, 2]


def pack(sequences: Sequence[Array], starts: Array, stops: Array) -> Array:
    """A chunk of each, end to end."""
    chunks = map(slice, starts, stops)
    return np.concatenate([sequence[chunk] for sequence, chunk in zip(sequences, chunks, strict=True)])


def _model(links: Sequence[Link], inputs: dict[str, int]) -> bytes:
    values = 1 + max(value for link in links for value in link.outputs)
    attributes: dict[str, Any] = {"inputs": len(inputs), "outputs": 1, "values": values, "links": len(links)}
    for index, link in enumerate(links):
        own = {"op_type": link.op_type, "inputs": link.inputs, "outputs": link.outputs, **link.attributes}
        attributes |= {f"{index}:{name}": value for name, value in own.items()}
    node = [field(wire.NODE_OP_TYPE, "Chain"), field(wire.NODE_DOMAIN, DOMAIN), field(wire.NODE_OUTPUT, OUTPUT)]
    node += [field(wire.NODE_INPUT, name) for name in inputs]
    node += [field(wire.NODE_ATTRIBUTE, _attribute(name, value)) for name, value in attributes.items()]
    graph = [field(wire.GRAPH_NODE, b"".join(node))]
    graph += [field(wire.GRAPH_INPUT, wire.value_info(name, kind)) for name, kind in inputs.items()]
    graph += [field(wire.GRAPH_OUTPUT, wire.value_info(OUTPUT, wire.FLOAT))]
    ir_version = field(1, 10)
    opsets = field(8, field(1, "") + field(2, 23)) + field(8, field(1, DOMAIN) + field(2, 1))
    return ir_version + opsets + field(wire.MODEL_GRAPH, b"".join(graph))


def _attribute(name: str, value: int | float | str | list[int]) -> bytes:
    """An AttributeProto: its name, its type, and the field for that type."""
    if isinstance(value, list):
        return field(1, name) + field(20, 7) + b"".join(field(8, each % 2**64) for each in value)
    if isinstance(value, str):
        return field(1, name) + field(20, 3) + field(4, value)
    if isinstance(value, float):
        return field(1, name) + field(20, 1) + field(2, value)
    return field(1, name) + field(20, 2) + field(3, value)
