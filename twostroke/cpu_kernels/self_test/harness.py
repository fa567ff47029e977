"""Runs the cases on a library, and compares what it gives. cpp/src/onnxruntime/known_answers.cpp does the same."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort

from twostroke.cpu_kernels.loading import configure, memory_file
from twostroke.cpu_kernels.self_test import attention, chain, experts, linear, norm, recurrent, routing
from twostroke.cpu_kernels.self_test.cases import OUTPUT, TOLERANCE, Array, Case, Test


def all_tests() -> Iterator[Test]:
    for part in linear, norm, experts, routing, attention, recurrent, chain:
        yield from part.tests()


def run_case(library: Path, case: Case) -> None:
    """Raises if the library is wrong."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    options.log_severity_level = 4
    options.register_custom_ops_library(str(library))
    file = memory_file("weights", case.weights)
    configure(options, file)
    session = ort.InferenceSession(case.model(), options, ["CPUExecutionProvider"], enable_fallback=False)
    os.close(int(file.name))

    for step in case.steps:
        values = list(map(ort.OrtValue.ortvalue_from_numpy, step.inputs))
        binding = session.io_binding()
        for name, value in zip(case.inputs(), values, strict=True):
            binding.bind_ortvalue_input(name, value)
        binding.bind_output(OUTPUT)
        session.run_with_iobinding(binding)
        compare(binding.get_outputs()[0].numpy(), step.expected, case.tolerance, case.is_relative)
    for state in case.states:
        compare(case.steps[-1].inputs[state.position][state.rows], state.expected, case.tolerance)


def compare(found: Array, expected: Array, tolerance: float = TOLERANCE, is_relative: bool = False) -> None:
    """An expected NaN marks memory that must be left as it was."""
    if found.shape != expected.shape:
        raise ValueError(f"it gave the shape {found.shape} for {expected.shape}")
    is_untouched = np.isnan(expected)
    if not np.isnan(found[is_untouched]).all():
        raise ValueError("it wrote to memory that it was not given")
    found = found[~is_untouched]
    expected = expected[~is_untouched]
    scale = np.abs(expected) if is_relative else np.abs(expected).max()
    error = (np.abs(found - expected) / scale).max()
    if not error <= tolerance:  # so that NaN fails
        raise ValueError(f"its answer is wrong by {error:.1e} of the scale")
