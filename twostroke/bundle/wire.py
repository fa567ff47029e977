"""Protobuf's wire format, for the few fields of onnx.proto that a load needs. Importing onnx would double its time."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

# How a field's value is written.
_VARINT = 0
_FIXED64 = 1
_SIZED = 2
_FIXED32 = 5

# ONNX's numbers for element types.
FLOAT = 1
UINT8 = 2
INT32 = 6
INT64 = 7
FLOAT16 = 10
BFLOAT16 = 16

# Fields' numbers in onnx.proto.
MODEL_GRAPH = 7
GRAPH_NODE = 1
GRAPH_INITIALIZER = 5
GRAPH_INPUT = 11
GRAPH_OUTPUT = 12
NODE_INPUT = 1
NODE_OUTPUT = 2
NODE_OP_TYPE = 4
NODE_ATTRIBUTE = 5
NODE_DOMAIN = 7
_TENSOR_DIMS = 1
_TENSOR_TYPE = 2
_TENSOR_NAME = 8
_TENSOR_EXTERNAL_DATA = 13


class StoredTensor(NamedTuple):
    """An initializer whose data is in the weights file."""

    name: str
    type: int
    shape: tuple[int, ...]
    offset: int
    length: int  # in bytes
    readers: frozenset[str]  # the op types of the nodes that read it


def stored_tensors(model: bytes) -> list[StoredTensor]:
    graph = _fields(b"".join(_fields(model)[MODEL_GRAPH]))
    readers = defaultdict(set)
    for node in map(_fields, graph[GRAPH_NODE]):
        for name in node[NODE_INPUT]:
            readers[name].add(node[NODE_OP_TYPE][-1].decode())
    found = []
    for tensor in map(_fields, graph[GRAPH_INITIALIZER]):
        if not tensor[_TENSOR_EXTERNAL_DATA]:
            continue
        where = {entry[1][-1]: entry[2][-1] for entry in map(_fields, tensor[_TENSOR_EXTERNAL_DATA])}
        name = tensor[_TENSOR_NAME][-1]
        found.append(
            StoredTensor(
                name.decode(),
                tensor[_TENSOR_TYPE][-1],
                tuple(tensor[_TENSOR_DIMS]),
                int(where.get(b"offset", 0)),
                int(where[b"length"]),
                frozenset(readers[name]),
            )
        )
    return found


def field(number: int, value: int | float | str | bytes) -> bytes:
    """A message is its fields, joined. Two messages joined are read as one."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    if isinstance(value, float):
        return _varint(number << 3 | _FIXED32) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | _SIZED) + _varint(len(data)) + data


def value_info(name: str, element_type: int, shape: tuple[int, ...] | None = None) -> bytes:
    tensor_type = field(1, element_type)
    if shape is not None:
        tensor_type += field(2, b"".join(field(1, field(1, size)) for size in shape))
    return field(1, name) + field(2, field(1, tensor_type))


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    """Each field's values, by its number: integers, or bytes."""
    found = defaultdict(list)
    for number, value in _each_field(message):
        found[number].append(value)
    return found


def _each_field(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        number, kind = divmod(key, 8)
        if kind == _VARINT:
            value, at = _read_varint(message, at)
            yield number, value
            continue
        if kind == _SIZED:
            size, at = _read_varint(message, at)
        elif kind in (_FIXED32, _FIXED64):
            size = 4 if kind == _FIXED32 else 8
        else:
            raise ValueError("it is not an ONNX file")
        yield number, message[at : at + size]
        at += size


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while message[at] > 127:
        value |= (message[at] & 127) << shift
        shift += 7
        at += 1
    return value | message[at] << shift, at + 1


def _varint(value: int) -> bytes:
    data = bytearray()
    while value > 127:
        data.append(value & 127 | 128)
        value >>= 7
    data.append(value)
    return bytes(data)
