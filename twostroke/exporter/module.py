"""Exports any torch module, from example inputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.fx.experimental import _config as symbolic_config
from torch.utils import _pytree as pytree

from twostroke.bundle import names
from twostroke.bundle.manifest import ModuleManifest
from twostroke.bundle.reference import Tensors
from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.exporter.eager import computing_in_fp32, record_calls, sharing_copy
from twostroke.exporter.graphs import Job, prepare, save
from twostroke.exporter.indices import TRANSLATIONS, lower_index_checks, mark_indices
from twostroke.exporter.module_shapes import (
    KEEP_SIZES_FREE,
    Shapes,
    StatedAxes,
    resampled,
    trace_hints,
    widened_examples,
)
from twostroke.exporter.ops import describe
from twostroke.exporter.passes.rotary import broadcast_angles
from twostroke.exporter.source import TORCH_DTYPES
from twostroke.exporter.stand_ins import StandIns
from twostroke.exporter.trace import capture, is_from_a_torch_layer, line_of, to_onnx
from twostroke.exporter.transformer_layers import apply_masks_as_given, meets_padding, without_fast_path


class Named(torch.nn.Module):
    """The module with its outputs flat and named, and with fp32 at its edges whatever it computes in."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.model = sharing_copy(module, dtype).eval()
        self._inputs = list(inputs)
        for buffer in self.model.buffers():  # the module may write to them, and they are its owner's
            buffer.data = buffer.data.clone()
        apply_masks_as_given(self.model)
        self.edge = torch.nn.Buffer(torch.zeros(0, dtype=dtype), persistent=False)  # its dtype is the inputs'

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        narrow = (x.to(self.edge.dtype, copy=True) if x.is_floating_point() else x.clone() for x in inputs)
        arguments = dict(zip(self._inputs, narrow, strict=True))
        with without_fast_path(), StandIns() if torch.compiler.is_exporting() else nullcontext():
            result = self.model(**arguments)
        outputs = {}
        for path, leaf in pytree.tree_flatten_with_path(result)[0]:
            name = ".".join(str(key).strip(".[]'") for key in path)
            if not name[:1].isalpha() or name in self._inputs:
                name = f"output.{name}".rstrip(".")
            if isinstance(leaf, torch.Tensor):
                outputs[name] = leaf.float() if leaf.is_floating_point() else leaf
            elif leaf is not None:
                raise UnsupportedModelError(f"its {name} is a {type(leaf).__name__}. Return tensors")
        return outputs


def run_named(named: Named, inputs: Tensors) -> Tensors:
    return {name: tensor.numpy() for name, tensor in named(*map(torch.tensor, inputs.values())).items()}


@contextmanager
def _naming_exhaustion() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UnsupportedModelError(
            "it nests deeper than Python's recursion limit. Flatten it, or call sys.setrecursionlimit"
        ) from None
    except MemoryError:
        raise UnsupportedModelError(
            "there is not enough memory to run it at twice the example's sizes. Give a smaller example"
        ) from None


@_naming_exhaustion()
def write_module(
    module: torch.nn.Module,
    inputs: Mapping[str, Any],
    axes: StatedAxes | None,
    more_inputs: Sequence[Mapping[str, Any]],
    job: Job,
) -> ModuleManifest:
    example = _as_arrays(inputs)
    feeds = [example]
    for feed in map(_as_arrays, more_inputs):
        if feed.keys() != example.keys():
            raise TwostrokeError(f"each of check_inputs must have the example's names: {', '.join(example)}.")
        feeds.append({name: feed[name] for name in example})
    dtype = TORCH_DTYPES[job.dtype]
    named = Named(module, list(example), dtype)
    with computing_in_fp32(named) as twin:
        output_names = list(_must_run(twin, example, "the example inputs"))
        for number, feed in enumerate(feeds[1:]):
            _must_run(twin, feed, f"check_inputs[{number}]")
        if meets_padding(twin, partial(_attempt, twin, example)):
            job.progress.warn(
                "at padded positions, TransformerEncoder gives zeros under torch.no_grad() and computed values "
                "otherwise. The bundle gives the computed values. Mask them, or pass enable_nested_tensor=False."
            )
        traced_at = next(feed for feed in widened_examples(example, axes) if _runs(twin, feed))
        program, shapes = _traced(named, traced_at, axes, partial(_runs, twin), job)
        infinities = _infinite_constants(program)
        for place in infinities:
            job.progress.warn(
                f"the infinite constant at {place} gives NaN for a row that is all masked. Use finfo.min."
            )
        traced = _converted(program, list(example), output_names, job)
        for sizes in *shapes.trials(), *shapes.conversion_trials():
            feed = resampled(traced_at, shapes.at(sizes))
            outputs = _attempt(twin, feed)
            if not isinstance(outputs, Exception) and all((each < np.inf).all() for each in outputs.values()):
                feeds.append(feed)
    if len(feeds) < 2:
        raise UnsupportedModelError(
            "it fails on all inputs but the example, so it cannot be checked. Pass check_inputs"
        )

    try:
        record_calls(named, dtype, run_named, feeds, job.progress).save(job.folder / names.REFERENCE)
    except UnsupportedModelError as error:
        hint = f"; see the infinite constant at {infinities[0]}" if infinities else ""
        raise UnsupportedModelError(f"{error}{hint}") from None
    except (IndexError, RuntimeError) as error:
        raise UnsupportedModelError(f"torch cannot run it in {job.dtype} ({summary(error)})") from error
    prepare(traced, (), job, cached=False)
    for value in traced.graph.inputs:
        value.shape = ir.Shape(shapes.by_input[value.name or ""])
    save(traced, names.MODEL, job)
    return ModuleManifest(
        **job.common_fields(type(module).__name__),
        inputs=describe(traced.graph.inputs),
        outputs=describe(traced.graph.outputs),
        axes=shapes.axes,
    )


def _attempt(twin: Named, feed: Tensors) -> Tensors | Exception:
    try:
        return run_named(twin, feed)
    except UnsupportedModelError:
        raise
    except Exception as error:  # the module's own way of refusing an input
        return error


def _runs(twin: Named, feed: Tensors) -> bool:
    return not isinstance(_attempt(twin, feed), Exception)


def _must_run(twin: Named, feed: Tensors, description: str) -> Tensors:
    outputs = _attempt(twin, feed)
    if isinstance(outputs, Exception):
        raise TwostrokeError(f"the module fails on {description}: {summary(outputs)}.") from outputs
    return outputs


def _traced(
    named: Named, example: Tensors, axes: StatedAxes | None, runs: Callable[[Tensors], bool], job: Job
) -> tuple[torch.export.ExportedProgram, Shapes]:
    """Refuses a trace that holds only for some of the sizes that torch `runs`."""
    job.progress("tracing")
    tensors = tuple(map(torch.tensor, example.values()))
    hints = trace_hints(example, axes)
    program = capture(named, tensors, hints)
    _check_is_pure(program)
    shapes = Shapes(program, example, axes)
    # That trace takes it for granted that no size is 1. This one notes where the module asks, but finds no bounds.
    with symbolic_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        wary = Shapes(capture(named, tensors, hints), example, axes)
    for each in shapes, wary:
        each.check_no_branch_was_frozen(runs)
    job.progress(f"inputs: {shapes}")
    if axes is None:
        for axis in shapes.fixed_by_the_trace(runs):
            job.progress.warn(f"the bundle takes one size where torch takes others: {axis}. {KEEP_SIZES_FREE}.")
    return program, shapes


def _converted(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str], job: Job) -> ir.Model:
    mark_indices(program)
    traced = to_onnx(program, inputs, outputs, job.target.opset, job.progress, TRANSLATIONS)
    broadcast_angles(traced.graph)
    lower_index_checks(traced, on_gpu=job.target.on_gpu)
    return traced


def _as_arrays(inputs: Mapping[str, Any]) -> Tensors:
    if (
        not isinstance(inputs, Mapping)
        or not inputs
        or not all(isinstance(x, torch.Tensor | np.ndarray) for x in inputs.values())
    ):
        raise TwostrokeError('the inputs are tensors, by the names of forward\'s arguments: {"x": x, "mask": mask}.')
    arrays = {}
    for name, value in inputs.items():
        try:
            tensor = torch.as_tensor(value).detach().cpu()
            arrays[name] = np.array((tensor.float() if tensor.is_floating_point() else tensor).numpy(), order="C")
        except (RuntimeError, TypeError, ValueError) as error:
            raise TwostrokeError(f"cannot read the input {name}: {summary(error)}. Pass a dense tensor.") from error
    return arrays


def _check_is_pure(program: torch.export.ExportedProgram) -> None:
    state = {*program.graph_signature.inputs_to_buffers, *program.graph_signature.inputs_to_parameters}
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema and schema.is_mutable and node.args and str(node.args[0]) in state:
            raise UnsupportedModelError(
                f"it changes its own state at {line_of(node)}. Make that an input and an output"
            )


def _infinite_constants(program: torch.export.ExportedProgram) -> list[str]:
    """Where the module's own code makes one that reaches a softmax."""
    reaches: set[torch.fx.Node] = set()
    for node in reversed(program.graph.nodes):
        if node in reaches or "softmax" in str(node.target) or "scaled_dot_product" in str(node.target):
            reaches.update(node.all_input_nodes)
    places = []
    for node in program.graph.nodes:
        is_infinite = any(isinstance(each, float) and math.isinf(each) for each in node.args)
        if is_infinite and node in reaches and not is_from_a_torch_layer(node):
            places.append(line_of(node) or node.name)
    return list(dict.fromkeys(places))
