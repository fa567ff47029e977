"""Spares a process that exports many models the work that would only be repeated. The graphs stay the same."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
from torch.onnx._internal._lazy_import import onnxscript_apis


def list_translations_once():
    """For every export, torch's converter parses the source of some 500 translations again."""
    onnxscript_apis.get_torchlib_ops = cache(onnxscript_apis.get_torchlib_ops)


@contextmanager
def tracing_once():
    """Most of an export's time goes into torch's capture and decomposition. A second target reuses the first's.

    A capture depends on the target only through the wrapper that is traced. A decomposition is reused only if it splits
    the same operators.
    """
    capture = torch.export.export
    decompose = torch.export.ExportedProgram.run_decompositions
    captured = {}
    decomposed = {}

    def capture_once(module, *arguments, **options):
        if type(module) not in captured:
            captured[type(module)] = capture(module, *arguments, **options)
        return captured[type(module)]

    def decompose_once(program, table):
        key = program, frozenset(node.target for node in program.graph.nodes if node.target in table)
        if key not in decomposed:
            decomposed[key] = decompose(program, table)
        return decomposed[key]

    with (
        mock.patch.object(torch.export, "export", capture_once),
        mock.patch.object(torch.export.ExportedProgram, "run_decompositions", decompose_once),
    ):
        yield
