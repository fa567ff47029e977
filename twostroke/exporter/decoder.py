"""Exports a causal language model: prefill and decode graphs, from one trace."""

import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.manifest import DecoderManifest
from twostroke.exporter.cases import choose_cases
from twostroke.exporter.eager import logits_of, record_reference
from twostroke.exporter.graphs import Job, prepare
from twostroke.exporter.lower import lower_decoder
from twostroke.exporter.lowering.cache_io import kv_cache
from twostroke.exporter.lowering.recurrent import slot_state
from twostroke.exporter.positions import add_offset, replace_counts
from twostroke.exporter.probe import probe_decoder
from twostroke.exporter.quantize.samples import LONGEST_SAMPLE, Reach
from twostroke.exporter.recurrent import OpaqueMixers, swap_mixers
from twostroke.exporter.text_files import TextModel
from twostroke.exporter.trace import Opaque, trace_packed


class _Decoder(Opaque):
    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, logit_indices: torch.Tensor) -> torch.Tensor:
        self.swap_attention()
        swap_mixers(self.model, OpaqueMixers())
        return logits_of(self.model, input_ids, position_ids, logit_indices.long())


def write_decoder(model: PreTrainedModel, text: TextModel | None, job: Job) -> tuple[DecoderManifest, ir.Model, Reach]:
    """Also returns the prepared trace, and the positions to calibrate on."""
    layers, vocab_size, length, numbering = probe_decoder(model, job.progress)
    layers = job.fit_layers(layers)
    if length.reason:
        job.progress(f"the bundle will hold {length.tokens:,} tokens: {length.reason}")
    if numbering.padding is not None:
        job.progress(f"the bundle will neither read nor generate the padding token, {numbering.padding}")

    sizes = {names.INPUT_IDS: 5, names.POSITION_IDS: 5, names.LOGIT_INDICES: 3}
    decoder = _Decoder(model, layers)
    add_offset(decoder.model, numbering.offset)
    traced = trace_packed(decoder, sizes, [names.LOGITS], length.tokens, job.target.opset, job.progress, may_count=True)
    counts = replace_counts(traced.graph, numbering)

    tokenizer = text.tokenizer if text else None
    may_jump = not counts and not numbering.offset
    cases = choose_cases(vocab_size, length.tokens, layers, tokenizer, may_jump, numbering.padding)
    record_reference(model, cases, job.progress).save(job.folder / names.REFERENCE)

    prepare(traced, layers, job)
    state = kv_cache(layers, job.dtype if job.target.on_gpu else "fp32")
    state += slot_state(traced.graph, job.target.on_gpu)
    lower_decoder(traced, layers, state, job)
    manifest = DecoderManifest(
        **job.common_fields(model.config.model_type),
        vocab_size=vocab_size,
        max_length=length.tokens,
        max_length_reason=length.reason,
        page_size=job.target.page_size,
        layers=layers,
        state=state,
        refused_token=numbering.padding,
        chat_templates=text.chat_templates if text else {},
        special_tokens=text.special_tokens if text else {},
    )
    # A model that counts its tokens would not follow the jumps that a longer range needs.
    reach = min(length.tokens, LONGEST_SAMPLE) if counts else length.tokens
    return manifest, traced, Reach(range(reach), numbering.offset)
