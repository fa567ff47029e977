"""What every kind of export does between the trace and the files."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from twostroke.bundle.integrity import file_sizes
from twostroke.bundle.manifest import FORMAT, FORMAT_VERSION, AttentionLayer, DType
from twostroke.bundle.targets import Target
from twostroke.bundle.widen import widen
from twostroke.errors import UnsupportedModelError, summary
from twostroke.exporter import products, storage
from twostroke.exporter.dtypes import check_dtypes, infer_dtypes
from twostroke.exporter.lowering import experts, precision
from twostroke.exporter.lowering.cache_io import attention_nodes
from twostroke.exporter.passes import projections, rotary, rows, scalars
from twostroke.exporter.trace import module_of
from twostroke.exporter.weights import write_weights
from twostroke.progress import Progress
from twostroke.version import VERSION


@dataclass(frozen=True)
class Job:
    folder: Path
    target: Target
    dtype: DType
    progress: Progress

    def common_fields(self, model_type: str) -> dict[str, Any]:
        """Those of every task's manifest, once the files are written."""
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "files": file_sizes(self.folder),
            "model_type": model_type,
            "target": self.target.name,
            "dtype": self.dtype,
            "versions": {"twostroke": VERSION, "torch": version("torch"), "transformers": version("transformers")},
        }

    def fit_layers(self, layers: tuple[AttentionLayer, ...]) -> tuple[AttentionLayer, ...]:
        """Widens each head to the next size that the target takes. Zeros fill it."""
        allowed = self.target.head_sizes
        if allowed is None:
            return layers
        fitted = []
        for layer in layers:
            sizes = [size for size in allowed if size >= layer.head_size]
            if not sizes:
                raise UnsupportedModelError(
                    f"its head size is {layer.head_size}, and the {self.target.name} target takes up to {max(allowed)}"
                )
            fitted.append(msgspec.structs.replace(layer, head_size=min(sizes)))
        return tuple(fitted)


def prepare(traced: ir.Model, layers: tuple[AttentionLayer, ...], job: Job, cached: bool = True) -> None:
    """Speeds the trace up and writes its weights, which all of its lowerings share."""
    job.progress(f"writing the graphs for {job.target.name}, in {job.dtype}")
    if len(attention_nodes(traced.graph)) != len(layers):
        raise UnsupportedModelError("it computes attention that its outputs do not depend on")
    _keep_only_module_names(traced)
    torchs_weights = list(traced.graph.initializers.values())
    passes: list[Callable[[ir.Graph], None]] = [
        projections.absorb_transposes,
        rows.cancel_transposes,
        rows.drop_batch_axis,
        rows.select_rows_early,
        rows.collapse_reshapes,
        products.make_opaque,
        projections.fuse_biases,
    ]
    if job.target.rotates_in_attention and cached:
        passes.insert(0, partial(rotary.fold_rotary, layers=layers))
    is_encoder = bool(layers) and not cached
    if cached or (is_encoder and job.target.merges_in_encoders):
        passes.append(projections.merge_projections)
    passes.append(partial(experts.stack_weights, target=job.target))
    _tidy(traced)
    if not job.target.on_gpu:
        storage.narrow_exact_weights(traced.graph)
    for each in passes:
        each(traced.graph)
        traced.graph.sort()
        common.RemoveUnusedNodesPass()(traced)
    storage.settle_storage(traced.graph, allows_narrow=not job.target.on_gpu)
    write_weights(traced.graph, job.folder, progress=job.progress)
    for value in torchs_weights:
        if not value.is_initializer():  # a global of the optimizer's may still reach it, and would keep the model
            value.const_value = None


def detach(traced: ir.Model, folder: Path) -> ir.Model:
    """A copy of a prepared trace that holds nothing of torch's, and reads its weights from the folder."""
    common.NameFixPass()(traced)
    copy = ir.serde.deserialize_model(ir.serde.serialize_model(traced))
    for name, value in copy.graph.initializers.items():
        value.type = traced.graph.initializers[name].type  # which may be wider than its tensor's
    ir.external_data.set_base_dir(copy.graph, folder)
    return copy


def save(model: ir.Model, file: str, job: Job) -> None:
    """Of the opaque nodes, only products may be left: every task lowers those alike."""
    products.lower(model.graph)
    _tidy(model)
    if not model.functions:
        model.opset_imports.pop("twostroke", None)
    if job.target.on_gpu:
        _fit_to_the_gpu(model, job.target)
    else:
        storage.declare_storage(model.graph)
        widen(model)
        if job.dtype != "fp32":
            scalars.drop_idle_casts(model.graph)
    ir.save(model, job.folder / file)
    try:
        onnx.checker.check_model(job.folder / file)
    except onnx.checker.ValidationError as error:
        raise UnsupportedModelError(f"its graph is not valid ONNX ({summary(error)})") from error


def _fit_to_the_gpu(model: ir.Model, target: Target) -> None:
    infer_dtypes(model)
    precision.avoid_missing_kernels(model, target)
    if target.may_sum_in_fp16:
        precision.sum_in_fp32(model)
    model.graph.sort()
    common.NameFixPass()(model)
    check_dtypes(model)


def _keep_only_module_names(model: ir.Model) -> None:
    """torch records stack traces, which hold paths of the exporting machine."""
    modules = {node: module_of(node) for node in model.graph.all_nodes()}
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node, module in modules.items():
        node.metadata_props["module"] = module
        for value in node.outputs:
            value.metadata_props.clear()
    model.producer_name = "twostroke"
    model.producer_version = None


def _tidy(model: ir.Model) -> None:
    model.graph.sort()
    ir.passes.Sequential(
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
        common.CommonSubexpressionEliminationPass(),
        common.NameFixPass(),
    )(model)
