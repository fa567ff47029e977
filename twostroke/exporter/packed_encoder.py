"""Traces an encoder so that its graph takes packed tokens.

Each token is traced as a sequence of its own, and only attention knows which belong together. A head that reads "the
first token" then gives a row for every token, of which each sequence's first is kept. So is the last, for a
head that reads that. A head that reads the tokens' mean is handed that mean, as a sequence of one token.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.manifest import AttentionLayer
from twostroke.bundle.packing import positions
from twostroke.bundle.reference import relative_error
from twostroke.errors import UnsupportedModelError
from twostroke.exporter.eager import computing_in_fp32
from twostroke.exporter.encoder_outputs import EncoderTrace, as_rows, outputs_of
from twostroke.exporter.graphs import Job
from twostroke.exporter.length import Length
from twostroke.exporter.loading.kinds import head_of, takes
from twostroke.exporter.lowering.uncached_attention import check_operators
from twostroke.exporter.probe import Probe
from twostroke.exporter.recurrent import first_scan
from twostroke.exporter.sequence_head import LastToken, find_last_token, last_rows, score_each_token
from twostroke.exporter.trace import Opaque, trace_packed

Reads = Literal["first", "mean"] | LastToken  # which of a text's tokens its classifier reads


class MisfitError(UnsupportedModelError):
    """The model does something, which the message names, that packed tokens cannot do."""


@dataclass(frozen=True)
class PackedFit:
    layers: tuple[AttentionLayer, ...]
    padding_position: int | None  # see packing.positions
    length: Length
    head_reads: Reads | None  # None unless it classifies texts
    outputs: list[str]


class _Encoder(Opaque):
    def __init__(self, model: PreTrainedModel, fit: PackedFit) -> None:
        super().__init__(model, fit.layers)
        self._head_reads = fit.head_reads
        if isinstance(fit.head_reads, LastToken):
            score_each_token(self.model, fit.head_reads)

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        offsets: torch.Tensor,
        types: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, ...]:
        self.swap_attention()
        types = None if types is None else types.long()[:, None]
        with _head_reading(self.model, partial(_means, offsets)) if self._head_reads == "mean" else nullcontext():
            outputs = as_rows(outputs_of(self.model, input_ids.long()[:, None], types, position_ids.long()[:, None]))
        if self._head_reads == "first":
            outputs[names.LOGITS] = outputs[names.LOGITS][offsets[:-1].long()]
        elif isinstance(self._head_reads, LastToken):
            outputs[names.LOGITS] = outputs[names.LOGITS][last_rows(self._head_reads, input_ids, offsets)]
        return tuple(outputs.values())


def trace(model: PreTrainedModel, has_types: bool, job: Job) -> EncoderTrace:
    fit = probe_packed(model)
    sizes = {names.INPUT_IDS: 7, names.POSITION_IDS: 7, names.QUERY_OFFSETS: 4}
    if has_types:
        sizes[names.TOKEN_TYPE_IDS] = 7
    with _findings_as_misfits():
        fit = replace(fit, layers=job.fit_layers(fit.layers))
        check_operators(fit.layers, job.target)
    traceable = _Encoder(model, fit)
    with _findings_as_misfits():
        traced = trace_packed(traceable, sizes, fit.outputs, fit.length.tokens, job.target.opset, job.progress)
    return EncoderTrace(traced, fit.layers, fit.padding_position, fit.length)


def probe_packed(model: PreTrainedModel) -> PackedFit:
    def hidden(twin: PreTrainedModel, ids: torch.Tensor, places: torch.Tensor | None) -> torch.Tensor:
        outputs = outputs_of(twin, ids[None], places=None if places is None else places[None])
        return as_rows(outputs)[names.LAST_HIDDEN_STATE]

    layer = first_scan(model)
    if layer:  # no misfit: a padded trace would unroll its loop, for minutes and for one length
        raise UnsupportedModelError(
            f"it has a recurrent layer ({layer}), which only a bundle that generates can run. Embed or classify with "
            "sentence-transformers or transformers. If its score is a next token's logit, export the plain language "
            "model and use `forward`"
        )
    if not takes(model, "position_ids") and not takes(model, "kwargs"):
        raise MisfitError("it takes no position_ids")
    with computing_in_fp32(model) as twin:
        with _findings_as_misfits():
            probe = Probe(twin, hidden, causal_only=False)
            layers = probe.check_is_token_local()
            padding = _padding_position(probe, getattr(model.config, "pad_token_id", None))
        outputs = list(outputs_of(twin, probe.tokens[None]))
        head_reads = None
        if head_of(type(model)) == "sequence":
            head_reads = find_last_token(model) or _what_the_head_reads(twin, probe.tokens[None])
    length = Length(probe.length.tokens - (0 if padding is None else padding + 1), probe.length.reason)
    return PackedFit(layers, padding, length, head_reads, outputs)


@contextmanager
def _findings_as_misfits() -> Iterator[None]:
    """A refusal that was raised from another exception reports a crash. That may be our fault, so it stays an error."""
    try:
        yield
    except UnsupportedModelError as error:
        if error.__cause__ is not None:
            raise
        raise MisfitError(str(error)) from error


def _padding_position(probe: Probe, padding_id: int | None) -> int | None:
    for padding in (None, padding_id):
        module = probe.differs_from_default(torch.tensor(positions(probe.tokens.tolist(), padding)))
        if not module:
            return padding
    raise UnsupportedModelError(f"it has a position offset that is not RoBERTa's (first seen in {module})")


def _what_the_head_reads(twin: PreTrainedModel, ids: torch.Tensor) -> Reads:
    """The twin has the probe's attention, in which a token sees only itself."""

    def logits(ids: torch.Tensor) -> Any:
        return outputs_of(twin, ids)[names.LOGITS].numpy()

    expected = logits(ids)

    def is_unchanged_by(pool: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        with _head_reading(twin, pool):
            try:
                return relative_error(logits(ids), expected) < 1e-4
            except (IndexError, RuntimeError):  # it pairs the hidden states with something else of each token
                return False

    if relative_error(logits(ids[:, :1]), expected) < 1e-4:
        return "first"
    # A head that reads the base model's own pooler is unchanged by anything that it is handed.
    if is_unchanged_by(lambda hidden: hidden.mean(1, keepdim=True)) and not is_unchanged_by(torch.zeros_like):
        return "mean"
    raise MisfitError("its head reads neither the first token, the last, nor the tokens' mean")


@contextmanager
def _head_reading(model: PreTrainedModel, pool: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Hands the head what `pool` makes of the last hidden state."""

    def hand_over(_module: object, _inputs: object, output: Any) -> None:
        output["last_hidden_state"] = pool(output["last_hidden_state"])

    with model.base_model.register_forward_hook(hand_over):
        yield


def _means(offsets: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """[tokens, 1, width] to [sequences, 1, width]."""
    rows = hidden[:, 0].float()
    numbers = torch.ones_like(rows[:, 0]).cumsum(0)  # from 1. The trace refuses arange, as a sign of counting.
    starts = offsets[:-1, None].float()
    ends = offsets[1:, None].float()
    shares = ((starts < numbers) & (numbers <= ends)).float() / (ends - starts)  # [sequences, tokens]
    return (shares @ rows).to(hidden.dtype)[:, None]
