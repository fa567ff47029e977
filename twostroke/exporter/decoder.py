"""Exports a causal language model: prefill and decode graphs, from one trace."""

from pathlib import Path

import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.manifest import DecoderManifest
from twostroke.exporter.cases import choose_cases
from twostroke.exporter.eager import logits_of, record_reference
from twostroke.exporter.graphs import Job, name_axes, prepare, save
from twostroke.exporter.lowering import dense_attention, experts, paged_attention
from twostroke.exporter.lowering.cache_io import kv_cache
from twostroke.exporter.ops import Ops, replace
from twostroke.exporter.probe import probe_decoder
from twostroke.exporter.text_files import TextModel
from twostroke.exporter.trace import Opaque, trace_packed


class _Decoder(Opaque):
    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, logit_indices: torch.Tensor) -> torch.Tensor:
        self.swap_attention()
        return logits_of(self.model, input_ids, position_ids, logit_indices.long())


def write_decoder(model: PreTrainedModel, text: TextModel | None, job: Job) -> DecoderManifest:
    layers, vocab_size, length = probe_decoder(model)
    job.check_layers(layers)
    if length.reason:
        job.progress(f"the bundle will hold {length.tokens:,} tokens: {length.reason}")
    job.progress("recording torch's logits")
    cases = choose_cases(vocab_size, length.tokens, layers, text.tokenizer if text else None)
    record_reference(model, cases).save(job.folder / names.REFERENCE)

    sizes = {names.INPUT_IDS: 5, names.POSITION_IDS: 5, names.LOGIT_INDICES: 3}
    traced = trace_packed(_Decoder(model, layers), sizes, [names.LOGITS], length.tokens, job.target.opset, job.progress)
    prepare(traced, layers, job)
    state = kv_cache(layers, job.dtype if job.target.on_gpu else "fp32")
    for file, decode in (names.PREFILL, False), (names.DECODE, True):
        graph = (lowered := traced.clone()).graph
        graph.name = Path(file).stem
        if decode:
            _give_logits_for_every_token(graph)
        if job.target.page_size:
            paged_attention.lower(lowered, layers, state, job.target.page_size, decode)
            experts.lower_standard(graph, decode)
        else:
            dense_attention.lower(graph, layers, state, decode, ragged=job.target.ragged)
        name_axes(graph, "sequences" if decode else "tokens", names.INPUT_IDS, names.POSITION_IDS)
        name_axes(graph, "sequences" if decode else "rows", names.LOGIT_INDICES, names.LOGITS)
        save(lowered, file, job)
    return DecoderManifest(
        **job.common_fields(model.config.model_type),
        vocab_size=vocab_size,
        max_length=length.tokens,
        max_length_reason=length.reason,
        page_size=job.target.page_size,
        layers=layers,
        state=state,
        chat_templates=text.chat_templates if text else {},
        special_tokens=text.special_tokens if text else {},
    )


def _give_logits_for_every_token(graph: ir.Graph) -> None:
    (indices,) = (value for value in graph.inputs if value.name == names.LOGIT_INDICES)
    aliases = [indices]
    for alias in aliases:
        for node in alias.consumers():
            if node.op_type in ("Cast", "Reshape"):
                aliases.append(node.outputs[0])
            elif node.op_type == "Gather" and node.inputs[1] is alias:
                replace(node, Ops(graph, node).Identity(node.inputs[0]))
    ops = Ops(graph)
    every = ops.Range(0, ops.Squeeze(ops.Shape(graph.inputs[0])), 1)
    indices.replace_all_uses_with(ops.Cast(every, to=ir.DataType.INT32))
    graph.inputs.remove(indices)
