"""Hands a session its weights so that it holds each once, and nothing that it reads later lies in the bundle's file.

A mapping of that file would change when the file is overwritten, and kill the process when it is truncated.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnxruntime as ort

from twostroke.bundle import names, wire
from twostroke.bundle.wire import StoredTensor

Start = Callable[[bytes], ort.InferenceSession]  # from a serialized model

_DTYPES = {wire.FLOAT: np.float32, wire.UINT8: np.uint8}
# onnxruntime packs these operators' weights or reads them as they are. It never edits one under its own name.
_PLAIN_READERS = {"MatMul", "Gemm", "MatMulNBits", "Conv", "Gather", "MoE", "QMoE"}
_PROT_NONE, _MAP_FIXED = 0, 0x10
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def read_weights(path: Path) -> mmap.mmap | None:
    """The whole file, in the process's own memory. None if it is empty."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return None
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        _fill(memory, file, 0, size)
        return memory


def start_sharing(
    model: bytes, memory: mmap.mmap | None, options: ort.SessionOptions, start: Start
) -> ort.InferenceSession:
    """A session that reads its weights where they are in `memory`."""
    if memory is None:
        return start(model)
    _offer(memory, options)
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    session = start(model)
    session.borrowed_weights = memory  # which must live as long
    return session


def start_copying(model: bytes, path: Path, options: ort.SessionOptions, start: Start) -> ort.InferenceSession:
    """onnxruntime copies every tensor, and then frees those that it has packed, folded or moved to a GPU."""
    with path.open("rb") as file:
        if not file.peek(1):
            return start(model)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            _offer(mapping, options)
            return start(model)


def start_packing(model: bytes, path: Path, options: ort.SessionOptions, start: Start) -> ort.InferenceSession:
    """A session on the CPU. It packs its matrices straight from the file, and only the other tensors are copied.

    Copying them all would take twice the time and memory. Which ones get packed depends on the CPU, so each is lent
    as a tensor of its own, and onnxruntime tells by letting go of it.
    """
    tensors = wire.stored_tensors(model)
    plain = [tensor for tensor in tensors if tensor.readers <= _PLAIN_READERS]
    # A 16-bit weight is widened once. By default, one of over 1 GB would be widened again at every step.
    options.add_session_config_entry("optimization.constant_folding_max_output_size_in_bytes", str(sys.maxsize))
    if 8 * _bytes_in(plain) <= 7 * _bytes_in(tensors):  # the others might be kept beside what is made of them
        return start_copying(model, path, options, start)
    plain = [tensor for tensor in plain if tensor.type in _DTYPES]  # a 16-bit table is never packed

    with path.open("rb") as file:
        # Python's own mapping of a file would keep it open for as long as the model lives.
        memory = mmap.mmap(-1, os.fstat(file.fileno()).st_size, flags=mmap.MAP_PRIVATE)
        _replace_pages(memory, 0, len(memory), _READ_WRITE, file)
        arrays = {each.name: np.ndarray(each.shape, _DTYPES[each.type], memory, each.offset) for each in plain}
        lent = {name: ort.OrtValue.from_dlpack(array) for name, array in arrays.items()}
        watched = {name: weakref.ref(array) for name, array in arrays.items()}
        for name in lent:
            options.add_initializer(name, lent[name])
        session = start_sharing(model + _keep_unpacked(plain), memory, options, start)
        arrays.clear()
        lent.clear()
        released = {name for name, array in watched.items() if array() is None}

        _replace_pages(memory, 0, len(memory), _PROT_NONE)  # so that a stray read could never give a wrong answer
        for begin, end in _page_ranges([each for each in tensors if each.name not in released], len(memory)):
            _replace_pages(memory, begin, end, _READ_WRITE)
            _fill(memory, file, begin, end)
    return session


def _keep_unpacked(tensors: list[StoredTensor]) -> bytes:
    """What to add to a model so that a tied head packs no second copy of its embedding: inputs are never packed."""
    tied = [each for each in tensors if each.readers == {"Gather", "Gemm"}]
    inputs = [wire.field(wire.GRAPH_INPUT, wire.value_info(each.name, each.type, each.shape)) for each in tied]
    return wire.field(wire.MODEL_GRAPH, b"".join(inputs))


def _bytes_in(tensors: list[StoredTensor]) -> int:
    return sum(tensor.length for tensor in tensors)


def _offer(memory: mmap.mmap, options: ort.SessionOptions) -> None:
    buffer = np.frombuffer(memory, np.uint8)
    options.add_external_initializers_from_files_in_memory([names.WEIGHTS], [buffer], [len(memory)])


def _page_ranges(tensors: list[StoredTensor], size: int) -> list[list[int]]:
    """Where they lie, from the start of a page, with neighbours joined."""
    ranges: list[list[int]] = []
    for tensor in sorted(tensors, key=lambda each: each.offset):
        begin = tensor.offset - tensor.offset % mmap.PAGESIZE
        end = min(tensor.offset + tensor.length, size)
        if ranges and begin <= ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], end)
        else:
            ranges.append([begin, end])
    return ranges


def _replace_pages(memory: mmap.mmap, begin: int, end: int, protection: int, file: BinaryIO | None = None) -> None:
    """Puts fresh memory, or a mapping of the file, at the same addresses, which onnxruntime may have kept."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    address = np.frombuffer(memory, np.uint8).ctypes.data + begin
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | (0 if file else mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE)
    if libc.mmap(address, end - begin, protection, flags, file.fileno() if file else -1, 0) != address:
        raise MemoryError


def _fill(memory: mmap.mmap, file: BinaryIO, begin: int, end: int) -> None:
    while begin < end:
        count = os.preadv(file.fileno(), [memoryview(memory)[begin:end]], begin)
        if not count:
            raise OSError(f"{names.WEIGHTS} was truncated as it was read")
        begin += count
