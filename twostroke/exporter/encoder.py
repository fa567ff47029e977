"""Exports a transformers model that reads a text and generates nothing: packed if it fits that path, or else padded."""

from typing import Any

import numpy as np
import onnx_ir as ir
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.manifest import EncoderManifest, Encoding
from twostroke.bundle.packing import Tokens, pack
from twostroke.bundle.reference import Calls
from twostroke.errors import UnsupportedModelError, summary
from twostroke.exporter import packed_encoder, padded_encoder
from twostroke.exporter.cases import sample_tokens
from twostroke.exporter.eager import record_calls
from twostroke.exporter.encoder_outputs import EncoderTrace, run_unpacked
from twostroke.exporter.graphs import Job, prepare
from twostroke.exporter.loading.kinds import head_of, readable_tokens, takes
from twostroke.exporter.lower import lower_encoder
from twostroke.exporter.ops import describe
from twostroke.exporter.packed_encoder import MisfitError, PackedFit
from twostroke.exporter.padded_probe import PaddedFit, probe_padded
from twostroke.exporter.sentence_files import SentenceFiles
from twostroke.exporter.sentence_recipe import make_recipe
from twostroke.exporter.sequence_head import edge_cases
from twostroke.exporter.text_files import TextModel

_LONG_CASE = 512
_LONGEST_CASE = 1024  # a longer one would take minutes and gigabytes in eager torch


def write_encoder(
    model: PreTrainedModel, text: TextModel | None, files: SentenceFiles, job: Job
) -> tuple[EncoderManifest, ir.Model]:
    """Also returns the prepared trace."""
    head = head_of(type(model))
    config = model.config
    takes_types = takes(model, "token_type_ids") and (not text or text.has_token_types)
    token_types = getattr(config, "type_vocab_size", 0) if takes_types else 0
    trace = _trace(model, bool(token_types), job)
    max_length = trace.length.tokens
    labels: dict[Any, str] = config.id2label or {}
    saved_side = (files.saved_tokenizer | files.tokenizer_arguments).get("truncation_side")
    side = saved_side or (text and text.truncation_side)
    encoding = Encoding(
        head=head,
        labels=tuple(name for _, name in sorted(labels.items())) if head in ("sequence", "token") else (),
        token_types=token_types,
        padding_position=trace.padding_position,
        pooling=files.pooling,
        truncation_side="left" if side == "left" else "right",
        recipe=make_recipe(files, model, text, max_length),
    )

    _record(model, text, encoding, trace, job).save(job.folder / names.REFERENCE)
    prepare(trace.model, trace.layers, job, cached=False)
    graph = lower_encoder(trace.model, trace.layers, head, job)
    manifest = EncoderManifest(
        **job.common_fields(model.config.model_type),
        vocab_size=readable_tokens(model),
        max_length=max_length,
        max_length_reason=trace.length.reason,
        layers=trace.layers,
        encoding=encoding,
        inputs=describe(graph.inputs),
        outputs=describe(graph.outputs),
    )
    return manifest, trace.model


def calibration_positions(model: PreTrainedModel) -> range:
    """All the position_ids that the model's bundle will take."""
    fit: PackedFit | PaddedFit
    try:
        fit = packed_encoder.probe_packed(model)
    except MisfitError:
        fit = probe_padded(model)
        if not fit.takes_positions:
            raise UnsupportedModelError(
                "it numbers its positions in a way of its own, so it cannot be calibrated. Leave out --quantize"
            ) from None
    first = 0 if fit.padding_position is None else fit.padding_position + 1
    return range(first, first + fit.length.tokens)


def _trace(model: PreTrainedModel, has_types: bool, job: Job) -> EncoderTrace:
    """Only a named lack of fit leads to the padded path. Any other failure of the packed one is an error."""
    try:
        return packed_encoder.trace(model, has_types, job)
    except MisfitError as error:
        misfit = str(error)
    job.progress(f"it will run in padded batches, because {misfit}")
    try:
        return padded_encoder.trace(model, has_types, job)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{error}. It cannot be packed either, because {misfit}") from error


def _record(model: PreTrainedModel, text: TextModel | None, encoding: Encoding, trace: EncoderTrace, job: Job) -> Calls:
    vocab_size = readable_tokens(model)
    random = np.random.default_rng(0)

    def sequence(length: int, natural: bool = False) -> Tokens:
        tokenizer = text.tokenizer if text and natural else None
        ids = sample_tokens(min(length, trace.length.tokens), vocab_size, tokenizer, random)
        return Tokens(ids.tolist(), np.sort(random.integers(encoding.token_types or 1, size=len(ids))).tolist())

    batches = [[sequence(7), sequence(40, natural=True), sequence(1)], [sequence(1)]]
    if encoding.head == "sequence":
        batches += edge_cases(model, list(sequence(3).ids), vocab_size)
    if trace.layers:
        past_windows = [layer.window + 40 for layer in trace.layers if layer.window and layer.window <= _LONGEST_CASE]
        batches.append([sequence(max([_LONG_CASE, *past_windows]), natural=True)])
    else:
        # Equal lengths are the only batches of a model that runs unpadded. Its windows and buckets are unknown.
        batches += [[sequence(1), sequence(1)], [sequence(10), sequence(10)]]
        batches.append([sequence(5), sequence(_LONGEST_CASE, natural=True)])
    try:
        calls = record_calls(
            model, model.dtype, run_unpacked, [pack(batch, encoding) for batch in batches], job.progress
        )
    except (IndexError, RuntimeError, ValueError) as error:
        raise UnsupportedModelError(f"torch cannot run it at every length and dtype ({summary(error)})") from error
    longest = calls.outputs[-1]
    calls.outputs[-1] = {name: longest[name] for name in longest if not name.startswith(names.HIDDEN_STATES)}
    return calls
