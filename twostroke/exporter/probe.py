"""Finds out, by running it, whether a model's tokens meet only in attention and in the recurrent layers that we know.

The graphs run the trace over the tokens of many sequences at once, and keep only those layers' state from step to step.
That is right if the model, with those layers taken out, is a function of each token's id and position alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.masking_utils import eager_mask

from twostroke.bundle.manifest import AttentionLayer
from twostroke.errors import UnsupportedModelError, summary
from twostroke.exporter.attention import Mask, read_call, read_mask, swap_attention
from twostroke.exporter.constants import EndlessConstants
from twostroke.exporter.eager import computing_in_fp32, first_tensor, logits_of
from twostroke.exporter.length import Length, stated_length
from twostroke.exporter.loading.kinds import readable_tokens
from twostroke.exporter.pace import paced
from twostroke.exporter.positions import Numbering, find_padding
from twostroke.exporter.recurrent import Convolution, Scan, swap_mixers
from twostroke.progress import SILENT, Progress

_TOKENS = 11
_TAIL = 3  # the last tokens, whose outputs must not depend on the others
_PASSES = 5  # over a decoder whose positions start at 0

Run = Callable[[PreTrainedModel, torch.Tensor, torch.Tensor | None], torch.Tensor]  # ids and positions to rows
Outputs = list[tuple[str, torch.Tensor]]  # each module's output for the last tokens, in the order they finish


def probe_decoder(
    model: PreTrainedModel, progress: Progress = SILENT
) -> tuple[tuple[AttentionLayer, ...], int, Length, Numbering]:
    """Its attention layers, vocabulary size, length and positions. A refusal is a clause that names the feature."""
    with computing_in_fp32(model) as twin, progress.stage("probing", _PASSES) as advance, paced(twin, advance, 1):
        probe = Probe(twin, lambda twin, ids, places: logits_of(twin, ids, places, torch.arange(len(ids))))
        swap_mixers(twin, probe)
        layers = probe.check_is_token_local(may_count=True)
        padding = find_padding(model, lambda first: probe.differs_from_default(first + torch.arange(_TOKENS)))
        numbering = Numbering(probe.counted_in, padding)
    if probe.width > readable_tokens(model):
        raise UnsupportedModelError("it predicts more tokens than it can read")
    return layers, probe.width, numbering.shorten(probe.length), numbering


class Probe:
    """Runs the model with stand-ins for attention and recurrent layers, in which each token sees only itself."""

    def __init__(self, model: PreTrainedModel, run: Run, causal_only: bool = True) -> None:
        self.length = stated_length(model)
        self.width = 0  # of what `run` gives
        self.counted_in: str | None = None  # the first module that depends on how many tokens came before
        drawn = torch.randint(readable_tokens(model), (2, _TOKENS), generator=torch.Generator().manual_seed(0))
        padding = getattr(model.config, "pad_token_id", None)
        if isinstance(padding, int):  # it may not count as a position
            drawn[drawn == padding] = int(padding == 0)
        self.tokens, self._others = drawn
        self._others[-_TAIL:] = self.tokens[-_TAIL:]
        self._model = model
        self._run = run
        self._causal_only = causal_only
        self._layers: list[AttentionLayer] = []
        self._masks: list[tuple[torch.Tensor, torch.Tensor, Mask | None]] = []  # as handed out, a copy, its meaning
        self._outputs: Outputs = []
        self._tokens = 0
        self._is_recurrent = False
        swap_attention(model, self._attend, self._make_mask)
        for name, module in model.named_modules():
            module.register_forward_hook(partial(self._record, name))

    def check_is_token_local(self, may_count: bool = False) -> tuple[AttentionLayer, ...]:
        positions = torch.arange(_TOKENS)
        whole = self._observe(self.tokens, positions)
        layers = tuple(self._layers)
        if not layers and not self._is_recurrent:
            raise UnsupportedModelError("it has no attention that goes through transformers' AttentionInterface")
        module = _first_difference(whole, self._observe(self._others, positions))
        if module:
            raise UnsupportedModelError(
                f"it mixes tokens outside attention, in a layer that we cannot replace (first seen in {module})"
            )
        module = _first_difference(whole, self._observe(self.tokens[-_TAIL:], positions[-_TAIL:]))
        self.counted_in = module
        if module and not may_count:
            raise UnsupportedModelError(f"it counts positions itself, ignoring position_ids (first seen in {module})")
        config = self._model.config.get_text_config()
        is_causal = any(layer.causal for layer in layers)  # if not, no cache reads the config's window
        if is_causal and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"]):
            self._note_claimed_window(getattr(config, "sliding_window", None), [layer.window for layer in layers])
        return layers

    def differs_from_default(self, positions: torch.Tensor) -> str | None:
        """The first module to which these positions of `tokens` are not those that the model takes when given none."""
        return _first_difference(self._observe(self.tokens, None), self._observe(self.tokens, positions))

    def convolve(self, call: Convolution) -> torch.Tensor:
        self._note_recurrence(call.rows)
        return call.rows * call.weight.sum((1, 2))

    def scan(self, call: Scan) -> torch.Tensor:
        self._note_recurrence(call.value)
        operands = [each.flatten(1) for each in (call.query, call.key, call.decay, call.beta) if each is not None]
        traces = torch.stack([_trace_of(each) for each in operands])
        return call.value * (1 + traces.sum(0)).unsqueeze(2)

    def _note_recurrence(self, rows: torch.Tensor) -> None:
        if len(rows) != self._tokens:
            raise UnsupportedModelError("it runs a recurrent layer over something other than its tokens")
        self._is_recurrent = True

    def _observe(self, tokens: torch.Tensor, positions: torch.Tensor | None) -> Outputs:
        self._layers = []
        self._outputs = []
        self._tokens = len(tokens)
        try:
            with EndlessConstants():
                rows = self._run(self._model, tokens, positions)
        except UnsupportedModelError:
            raise
        except Exception as error:
            raise UnsupportedModelError(f"it fails on token ids and positions alone ({summary(error)})") from error
        if rows.ndim != 2 or len(rows) != len(tokens):
            raise UnsupportedModelError("it does not give one row for each token")
        self.width = rows.shape[1]
        return [*self._outputs, ("the model", rows[-_TAIL:])]

    def _note_claimed_window(self, claimed: object, masked: list[int | None]) -> None:
        """transformers' caches and flash attention follow the claim, and its other attentions follow the mask."""
        if isinstance(claimed, int) and claimed > 0 and claimed not in masked:
            shortest = min([claimed, *filter(None, masked)])
            self.length = self.length.at_most(shortest, "past it, the model's sliding window and its mask disagree")

    def _record(self, name: str, _module: object, _inputs: object, output: object) -> None:
        first = first_tensor(output)
        if first is not None and first.ndim == 3 and first.shape[:2] == (1, self._tokens):
            self._outputs.append((name, first[0, -_TAIL:].float().clone()))

    def _make_mask(self, **arguments: Any) -> torch.Tensor | None:
        if arguments.get("local_size"):  # a two-sided window gets no mask while the text is shorter than it
            arguments["allow_is_bidirectional_skip"] = False
        tensor: torch.Tensor | None = eager_mask(**arguments)
        if tensor is not None:
            meaning = read_mask(arguments["mask_function"], arguments.get("local_size"), self.length.tokens)
            self._masks.append((tensor, tensor.clone(), meaning))
        return tensor

    def _attend(
        self,
        _module: object,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        known = [mask for given, copy, mask in self._masks if given is attention_mask and torch.equal(given, copy)]
        mask = known[0] if known else Mask(causal=False)
        layer = read_call(query, key, value, mask or Mask(), options)
        if attention_mask is not None and not known:
            raise UnsupportedModelError("it builds an attention mask or bias of its own")
        if mask is None:
            raise UnsupportedModelError("its attention mask has a pattern that we do not know")
        if self._causal_only and not mask.causal:
            raise UnsupportedModelError("its attention mask is not causal")
        if mask.chunk:
            self.length = self.length.at_most(mask.chunk, "past it, the model uses chunked attention")
        self._note_claimed_window(options.get("sliding_window"), [mask.window])
        self._layers.append(layer)

        key, value = (each.repeat_interleave(layer.heads // layer.kv_heads, dim=1) for each in (key, value))
        return (value * (1 + _trace_of(query + key))).transpose(1, 2).contiguous(), None


def _trace_of(tensor: torch.Tensor) -> torch.Tensor:
    """A number from -1 to 1 that depends on all of the last axis."""
    return tensor.mean(-1, keepdim=True) / (tensor.abs().mean(-1, keepdim=True) + 1e-6)


def _first_difference(expected: Outputs, found: Outputs) -> str | None:
    by_module: dict[str, list[torch.Tensor]] = {}
    for name, output in found:
        by_module.setdefault(name, []).append(output)
    for name, output in expected:
        other = by_module[name].pop(0) if by_module.get(name) else None
        if other is not None and other.shape == output.shape:
            scale = output.abs().nan_to_num(0, 0, 0).clamp(max=1e6).max()
            if ((other - output).abs() > 1e-3 * scale).any():
                return name
    return None
