"""Fills a folder with everything that a bundle holds, but for its manifest."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.integrity import file_sizes
from twostroke.bundle.manifest import DecoderManifest, DType, EncoderManifest, Manifest, Scheme, write_json
from twostroke.bundle.targets import TARGETS, Target
from twostroke.errors import TwostrokeError, UnsupportedModelError
from twostroke.exporter import room
from twostroke.exporter.decoder import write_decoder
from twostroke.exporter.encoder import calibration_positions, write_encoder
from twostroke.exporter.graphs import Job, detach
from twostroke.exporter.loading.adapter_files import SavedAdapter
from twostroke.exporter.loading.compiled import uncompiled
from twostroke.exporter.loading.kinds import readable_tokens
from twostroke.exporter.lower import lower_decoder, lower_encoder
from twostroke.exporter.module import write_module
from twostroke.exporter.module_shapes import StatedAxes
from twostroke.exporter.quantize.calibrate import Calibration, calibrate
from twostroke.exporter.quantize.rewrite import quantize_trace
from twostroke.exporter.quantize.samples import Reach, check_text
from twostroke.exporter.quiet import quiet
from twostroke.exporter.sentence_answers import complete_encoder
from twostroke.exporter.source import Source, load_model, location, narrow_dtype, sentence_files_of
from twostroke.exporter.text_files import TextModel, generation_defaults, load_text_model
from twostroke.exporter.tokenizer_source import check_borrowed_tokenizer
from twostroke.progress import Progress

_ONE_AT_A_TIME = threading.Lock()  # transformers' registries and torch's tracer are global


@dataclass(frozen=True)
class Unrounded:
    """What `quantize` needs, once the torch model is gone."""

    trace: ir.Model
    calibration: Calibration

    @property
    def has_router(self) -> bool:
        return any(node.op_type in ("TopK", "ArgMax") for node in self.trace.graph.all_nodes())


def write_model_bundle(
    source: Source,
    tokenizer: object,
    target: Target,
    dtype: DType | None,
    folder: Path,
    progress: Progress,
    scheme: Scheme | None,
    calibration_text: str | None,
) -> tuple[Manifest, Unrounded | None]:
    """The bundle is not quantized yet. With a scheme, this also takes from the model what `quantize` will need."""
    with _ONE_AT_A_TIME, quiet():
        progress(f"loading the adapter onto {source.base}" if isinstance(source, SavedAdapter) else "loading the model")
        job = Job(folder, target, dtype or (narrow_dtype(source) if target.on_gpu else "fp32"), progress)
        files = sentence_files_of(source)
        room.check_before_loading(source, files, job, scheme)
        model = load_model(source, job.dtype, progress, headless=files.pooling is not None)
        room.check_before_writing(source, model, job, scheme)
        if model.can_generate():
            write_json(folder / names.GENERATION_CONFIG, generation_defaults(source, model))
        text = _write_text_model(source, model, tokenizer, job)
        text_tokenizer = text.tokenizer if text else None
        if scheme:
            check_text(text_tokenizer, calibration_text, readable_tokens(model))
        calibration = None
        with _naming(model.config.model_type):
            manifest: DecoderManifest | EncoderManifest
            reach: Reach | None
            if model.can_generate():
                manifest, traced, reach = write_decoder(model, text, job)
            else:
                reach = Reach(calibration_positions(model)) if scheme else None
                manifest, traced = write_encoder(model, text, files, job)
                manifest = complete_encoder(manifest, files, text, folder)
            if scheme and reach:
                calibration = calibrate(model, text_tokenizer, calibration_text, reach, scheme == "int4", job)
        if isinstance(source, str | SavedAdapter) and not Path(location(source)).exists():
            manifest = msgspec.structs.replace(manifest, hub_id=location(source))
        if text:
            manifest = msgspec.structs.replace(manifest, text=text.settings)
        if calibration is None:
            return manifest, None
        return manifest, Unrounded(detach(traced, folder), calibration)


def quantize(
    manifest: Manifest, scheme: Scheme, unrounded: Unrounded, folder: Path, progress: Progress
) -> tuple[Manifest, float]:
    """Rounds the trace and lowers it again. Returns the new manifest, and the weights' size as a share of fp32's."""
    traced = unrounded.trace
    with _ONE_AT_A_TIME, quiet(), _naming(manifest.model_type):
        job = Job(folder, TARGETS[manifest.target], manifest.dtype, progress)
        size_ratio = quantize_trace(traced, manifest, scheme, unrounded.calibration, job)
        if isinstance(manifest, DecoderManifest):
            lower_decoder(traced, manifest.layers, manifest.state, job)
        else:
            assert isinstance(manifest, EncoderManifest)
            lower_encoder(traced, manifest.layers, manifest.encoding.head, job)
    return msgspec.structs.replace(manifest, files=file_sizes(folder)), size_ratio


def write_module_bundle(
    module: torch.nn.Module,
    inputs: Mapping[str, Any],
    axes: StatedAxes | None,
    more_inputs: Sequence[Mapping[str, Any]],
    target: Target,
    dtype: DType | None,
    folder: Path,
    progress: Progress,
) -> Manifest:
    if not isinstance(module, torch.nn.Module):
        raise TwostrokeError(f"export_module takes a torch.nn.Module, not a {type(module).__name__}.")
    module = uncompiled(module)
    job = Job(folder, target, dtype or ("fp16" if target.on_gpu else "fp32"), progress)
    with _ONE_AT_A_TIME, quiet(), _naming(type(module).__name__):
        return write_module(module, inputs, axes, more_inputs, job)


def _write_text_model(source: Source, model: PreTrainedModel, tokenizer: object, job: Job) -> TextModel | None:
    if tokenizer is None:
        check_borrowed_tokenizer(source, model)
    text = load_text_model(source, model, tokenizer)
    if text:
        text.save(job.folder)
    elif tokenizer is False:
        job.progress("the bundle will have no tokenizer, and take token ids only")
    else:
        job.progress.warn("found no tokenizer, so the bundle will take token ids only. Name one with --tokenizer.")
    return text


@contextmanager
def _naming(model_type: str) -> Iterator[None]:
    """The code below refuses with a clause."""
    try:
        yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"cannot export {model_type}: {error}.") from error
