"""Runs one of the library's operators by itself, and compares what it gives."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from twostroke.bundle import wire
from twostroke.bundle.wire import field
from twostroke.cpu_kernels import DOMAIN, OPERATIONS
from twostroke.cpu_kernels.loading import configure, memory_file

Array = NDArray[Any]
Attributes = Mapping[str, int | float | str | list[int]]
Test = tuple[str, Callable[[Path], None]]  # a name, and a function of the library that raises if it is wrong

_TOLERANCE = 1e-5  # as a share of the largest expected value
_TYPES = {"float32": wire.FLOAT, "int32": wire.INT32, "int64": wire.INT64}


class Link(NamedTuple):
    """Its values are numbered as src/chain.h says."""

    op_type: str
    attributes: Attributes
    inputs: list[int]
    outputs: list[int]


def run_operator(
    library: Path,
    op_type: str,
    attributes: Attributes,
    feeds: Sequence[Sequence[Array]],
    weights: bytes = b"",
    in_place: Sequence[int] = (),
) -> list[Array]:
    """Its first output for each list of inputs. Its other outputs are written over the inputs `in_place`."""
    count = len(feeds[0])
    return run_chain(library, [Link(op_type, attributes, list(range(count)), [count, *in_place])], feeds, weights)


def run_chain(library: Path, links: Sequence[Link], feeds: Sequence[Sequence[Array]], weights: bytes) -> list[Array]:
    """Its one output for each list of inputs. A bundle's operators all run as links, so they are tested as links."""
    inputs = [f"in{index}" for index in range(len(feeds[0]))]
    types = [_TYPES[array.dtype.name] for array in feeds[0]]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    options.log_severity_level = 4
    options.register_custom_ops_library(str(library))
    file = memory_file("weights", weights)
    configure(options, file)
    model = _model(links, dict(zip(inputs, types, strict=True)))
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)
    os.close(int(file.name))

    found = []
    for feed in feeds:
        values = list(map(ort.OrtValue.ortvalue_from_numpy, feed))
        binding = session.io_binding()
        for name, value in zip(inputs, values, strict=True):
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("out")
        session.run_with_iobinding(binding)
        found.append(binding.get_outputs()[0].numpy().copy())
    return found


def compare(found: Array, expected: Array, tolerance: float = _TOLERANCE) -> None:
    if found.shape != expected.shape:
        raise ValueError(f"it gave the shape {found.shape} for {expected.shape}")
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if not error <= tolerance:  # so that NaN fails
        raise ValueError(f"its answer is wrong by {error:.1e} of the scale")


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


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
    node = [field(wire.NODE_OP_TYPE, "Chain"), field(wire.NODE_DOMAIN, DOMAIN), field(wire.NODE_OUTPUT, "out")]
    node += [field(wire.NODE_INPUT, name) for name in inputs]
    node += [field(wire.NODE_ATTRIBUTE, _attribute(name, value)) for name, value in attributes.items()]
    graph = [field(wire.GRAPH_NODE, b"".join(node))]
    graph += [field(wire.GRAPH_INPUT, wire.value_info(name, kind)) for name, kind in inputs.items()]
    graph += [field(wire.GRAPH_OUTPUT, wire.value_info("out", wire.FLOAT))]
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
