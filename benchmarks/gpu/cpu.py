"""The CPU kernels on this host, which may have instructions and cores that no other test has had.

They run as single operators, so an onnxruntime that is too old for a bundle's graphs will do.
"""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto, helper

from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Case, Machine, NotRunError
from twostroke.cpu_kernels import DOMAIN, PAGE_SIZE
from twostroke.cpu_kernels.build import INSTRUCTION_SETS, compile_library
from twostroke.cpu_kernels.library import kernel_library, register_kernels, runnable_sets
from twostroke.cpu_kernels.loading import configure
from twostroke.cpu_kernels.self_test import find_fault
from twostroke.errors import UnavailableError
from twostroke.runtime.cores import usable_cores

_RUNS = 7
_TOLERANCE = 1e-5  # of the scale, as in the known-answer tests
_BARE = {"norm": 0, "epsilon": 0.0, "before": [], "bias": 0, "gated": 0, "after": []}


class Operator(NamedTuple):
    op_type: str
    attributes: dict[str, Any]
    inputs: list[NDArray[Any]]
    weights: bytes = b""
    in_place: Sequence[int] = ()  # the inputs that its other outputs are written over


def known_answers(_machine: Machine) -> Iterator[Case]:
    sets = runnable_sets()
    if not sets:
        raise NotRunError("the CPU kernels need an x86-64 CPU with AVX2")
    with ThreadPoolExecutor(usable_cores()) as compilers:
        builds = {INSTRUCTION_SETS[each]: compilers.submit(compile_library, each) for each in sets}
        for name, build in builds.items():
            yield f"known answers with {name}, on onnxruntime {ort.__version__}", partial(_check_build, build)


def _check_build(build: Future[Path]) -> None:
    fault = find_fault(build.result().read_bytes())
    require(fault is None, f"the library {fault}")


def thread_scaling(_machine: Machine, width: int = 2048) -> Iterator[Case]:
    """At the default width, the layers are Llama-3.2-1B's, and what decoding reads is larger than most L3 caches."""
    try:
        print(f"{kernel_library().instructions}, {usable_cores()} cores")
    except UnavailableError as error:
        raise NotRunError(str(error)) from error
    operators = {
        "a product for 1 token, fp16 weights": partial(_product, 1, width, 32 * width, bits=16),
        "a product for 1 token, int4 weights": partial(_product, 1, width, 128 * width, bits=4),
        "a product for 1 token, one layer's fp16 weights": partial(_product, 1, width, width, bits=16),
        "a product for 512 tokens, fp16 weights": partial(_product, 512, width, 4 * width, bits=16),
        "a product for 512 tokens, int4 weights": partial(_product, 512, width, 4 * width, bits=4),
        f"attention for 1 token on {4 * width:,}": partial(_attention, 1, 1, 4 * width),
        f"attention for 8 tokens, each on {4 * width:,}": partial(_attention, 8, 1, 4 * width),
        f"attention for a chunk of {width // 4} up to {width:,}": partial(_attention, 1, width // 4, width),
    }
    for name, make in operators.items():
        yield name, partial(_scale, make)


def _scale(make: Callable[[], Operator]) -> str:
    operator = make()
    cores = usable_cores()
    counts = sorted({min(2**power, cores) for power in range(math.ceil(math.log2(cores)) + 1)})
    with tempfile.NamedTemporaryFile() as weights:
        weights.write(operator.weights)
        weights.flush()
        expected, alone = _time(operator, Path(weights.name), 1)
        scale = np.abs(expected).max()
        require(0 < scale < np.inf, f"one thread's answer reaches {scale}")
        figures = [f"{1000 * alone:.2f} ms on 1 thread"]
        for threads in counts[1:]:
            found, seconds = _time(operator, Path(weights.name), threads)
            require(np.abs(found - expected).max() <= _TOLERANCE * scale, f"{threads} threads give another answer")
            figures.append(f"{alone / seconds:.1f} times as fast on {threads}")
    return ", ".join(figures)


def _time(operator: Operator, weights: Path, threads: int) -> tuple[NDArray[np.float32], float]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    register_kernels(options)
    configure(options, weights)
    session = ort.InferenceSession(_model(operator), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    values = list(map(ort.OrtValue.ortvalue_from_numpy, operator.inputs))
    for index, value in enumerate(values):
        binding.bind_ortvalue_input(f"in{index}", value)
    binding.bind_output("out")
    for index in operator.in_place:
        binding.bind_ortvalue_output(f"out{index}", values[index])
    seconds = []
    for _ in range(_RUNS):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        seconds.append(time.perf_counter() - start)
    return binding.get_outputs()[0].numpy().copy(), median(seconds)


def _model(operator: Operator) -> bytes:
    kinds = [helper.np_dtype_to_tensor_dtype(array.dtype) for array in operator.inputs]
    inputs = [helper.make_tensor_value_info(f"in{index}", kind, None) for index, kind in enumerate(kinds)]
    names = ["out", *(f"out{index}" for index in operator.in_place)]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    node = helper.make_node(operator.op_type, [each.name for each in inputs], names, domain=DOMAIN)
    for name, value in operator.attributes.items():
        kind = AttributeProto.INTS if isinstance(value, list) else None  # an empty list does not show its type
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    graph = helper.make_graph([node], "operator", inputs, outputs)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(DOMAIN, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


def _product(rows: int, depth: int, columns: int, bits: int) -> Operator:
    random = np.random.default_rng(0)
    inputs = [random.standard_normal((rows, depth), np.float32)]
    attributes = _BARE | {"depth": depth, "columns": columns, "offset": 0, "type": TensorProto.FLOAT16}
    if bits == 16:
        block = random.standard_normal((depth, depth), np.float32).astype(np.float16).tobytes()
        return Operator("Linear", attributes | {"by_column": 1, "block": 0}, inputs, block * (columns // depth))
    levels = random.bytes(depth * columns * bits // 8)
    scales = np.full(depth * columns // 32, 0.01, np.float16).tobytes()
    attributes |= {"bits": bits, "block": 32, "scales_offset": len(levels)}
    return Operator("Linear", attributes, inputs, levels + scales)


def _attention(sequences: int, new: int, length: int, heads: int = 32, kv_heads: int = 8, size: int = 64) -> Operator:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    page_table = np.arange(sequences * length // PAGE_SIZE, dtype=np.int32).reshape(sequences, -1)
    packed = [normal((sequences * new, count * size)) for count in (heads, kv_heads, kv_heads)]
    offsets = new * np.arange(sequences + 1, dtype=np.int32)
    cached = np.full(sequences, length - new, np.int32)
    cache = [normal((page_table.size, kv_heads, PAGE_SIZE * size)) for _ in "kv"]
    attributes = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "scale": size**-0.5}
    attributes |= {"window": 0, "softcap": 0.0, "causal": 1, "joined": 0, "sinks": 0}
    return Operator("Attention", attributes, [*packed, offsets, cached, page_table, *cache], in_place=(6, 7))
