"""Exports a transformers model that reads a text and generates nothing.

Each token is traced as a sequence of its own, and only attention knows which belong together. So the graph takes packed
tokens, and a head that reads "the first token" gives a row for every token, of which each sequence's first is kept.
"""

import inspect
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.manifest import EncoderManifest, Encoding, Head
from twostroke.bundle.packing import Tokens, pack, positions, unpack
from twostroke.bundle.reference import Tensors
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.cases import sample_tokens
from twostroke.exporter.eager import computing_in_fp32, record_calls
from twostroke.exporter.graphs import Job, prepare
from twostroke.exporter.lower import lower_encoder
from twostroke.exporter.ops import describe
from twostroke.exporter.probe import Probe
from twostroke.exporter.sentence_files import SentenceFiles
from twostroke.exporter.sentence_recipe import make_recipe
from twostroke.exporter.source import head_of, readable_tokens
from twostroke.exporter.text_files import TextModel
from twostroke.exporter.trace import Opaque, trace_packed

_LONGEST_CASE = 512


class _Encoder(Opaque):
    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        offsets: torch.Tensor,
        types: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, ...]:
        self.swap_attention()
        types = None if types is None else types.long()[:, None]
        outputs = _outputs(self.model, input_ids.long()[:, None], types, position_ids.long()[:, None])
        if head_of(type(self.model)) == "sequence":
            outputs[names.LOGITS] = outputs[names.LOGITS][offsets[:-1].long()]
        return tuple(outputs.values())


def write_encoder(
    model: PreTrainedModel, text: TextModel | None, files: SentenceFiles, job: Job
) -> tuple[EncoderManifest, ir.Model]:
    """Also returns the prepared trace."""
    head, config = head_of(type(model)), model.config
    takes_types = "token_type_ids" in inspect.signature(model.forward).parameters and (not text or text.has_token_types)
    layers, padding_position, max_length = probe_encoder(model, head)
    job.check_layers(layers)
    labels: dict[Any, str] = config.id2label or {}
    saved_side = (files.saved_tokenizer | files.tokenizer_arguments).get("truncation_side")
    side = saved_side or (text and text.truncation_side)
    encoding = Encoding(
        head=head,
        labels=tuple(name for _, name in sorted(labels.items())) if head in ("sequence", "token") else (),
        token_types=getattr(config, "type_vocab_size", 0) if takes_types else 0,
        padding_position=padding_position,
        pooling=files.pooling,
        truncation_side="left" if side == "left" else "right",
        recipe=make_recipe(files, model, text, max_length),
    )

    job.progress("recording torch's outputs")
    vocab_size, random = readable_tokens(model), np.random.default_rng(0)

    def sequence(length: int, natural: bool = False) -> Tokens:
        ids = sample_tokens(min(length, max_length), vocab_size, text.tokenizer if text and natural else None, random)
        return Tokens(ids.tolist(), np.sort(random.integers(encoding.token_types or 1, size=len(ids))).tolist())

    batches = [[sequence(7), sequence(40, natural=True), sequence(1)], [sequence(1)], [sequence(_LONGEST_CASE, True)]]
    calls = record_calls(model, model.dtype, run_unpacked, [pack(batch, encoding) for batch in batches])
    outputs = list(calls.outputs[0])
    calls.outputs[-1] = {name: calls.outputs[-1][name] for name in outputs if not name.startswith(names.HIDDEN_STATES)}
    calls.save(job.folder / names.REFERENCE)

    sizes = {names.INPUT_IDS: 7, names.POSITION_IDS: 7, names.QUERY_OFFSETS: 4}
    sizes |= {names.TOKEN_TYPE_IDS: 7} if encoding.token_types else {}
    traced = trace_packed(_Encoder(model, layers), sizes, outputs, max_length, job.target.opset, job.progress)
    prepare(traced, layers, job, cached=False)
    graph = lower_encoder(traced, layers, head, job)
    manifest = EncoderManifest(
        **job.common_fields(model.config.model_type),
        vocab_size=vocab_size,
        max_length=max_length,
        layers=layers,
        encoding=encoding,
        inputs=describe(graph.inputs),
        outputs=describe(graph.outputs),
    )
    return manifest, traced


def run_unpacked(model: PreTrainedModel, feed: Tensors) -> Tensors:
    """The reference: each sequence alone, as its user would run it, with the model's own positions."""
    alone = [
        _outputs(model, torch.tensor([ids]), torch.tensor([types]) if names.TOKEN_TYPE_IDS in feed else None, None)
        for ids, types in unpack(feed)
    ]
    return {name: torch.cat([each[name] for each in alone]).numpy() for name in alone[0]}


def _outputs(
    model: PreTrainedModel, ids: torch.Tensor, types: torch.Tensor | None, places: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """Each as [rows, width], in fp32."""
    given = {name: x for name, x in (("token_type_ids", types), ("position_ids", places)) if x is not None}
    if "use_cache" in inspect.signature(model.forward).parameters:
        given["use_cache"] = False  # type: ignore[assignment]
    result = model(input_ids=ids, output_hidden_states=True, return_dict=True, **given)
    outputs = {names.LAST_HIDDEN_STATE: result.get("last_hidden_state", result.hidden_states[-1])}
    outputs |= {f"{names.HIDDEN_STATES}.{index}": state for index, state in enumerate(result.hidden_states)}
    if "start_logits" in result:
        outputs[names.LOGITS] = torch.stack([result.start_logits, result.end_logits], -1)
    elif "logits" in result:
        outputs[names.LOGITS] = result.logits
    return {name: tensor.flatten(0, -2).float() for name, tensor in outputs.items()}


def probe_encoder(model: PreTrainedModel, head: Head | None) -> tuple[Any, int | None, int]:
    """Its attention layers, the padding id that its positions start after if they do, and the most tokens."""

    def hidden(twin: PreTrainedModel, ids: torch.Tensor, places: torch.Tensor | None) -> torch.Tensor:
        return _outputs(twin, ids[None], None, None if places is None else places[None])[names.LAST_HIDDEN_STATE]

    with computing_in_fp32(model) as twin:
        probe = Probe(twin, hidden, causal_only=False)
        layers = probe.check_is_token_local()
        tokens = probe.tokens.tolist()
        for padding in (None, getattr(model.config, "pad_token_id", None)):
            if not (module := probe.differs_from_default(torch.tensor(positions(tokens, padding)))):
                break
        else:
            raise UnsupportedModelError(f"it has a position offset that is not RoBERTa's (first seen in {module})")
    if head == "sequence" and any(layer.causal for layer in layers):
        raise UnsupportedModelError("it classifies by its last token, and only heads on the first are supported")
    return layers, padding, probe.length.tokens - (0 if padding is None else padding + 1)
