"""What quantization needs from the torch model: each layer's inputs, how much its outputs matter, and a yardstick."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from twostroke.exporter.banks.calls import count_experts, is_bank, routed_rows
from twostroke.exporter.eager import computing_in_fp32
from twostroke.exporter.loading.kinds import readable_tokens
from twostroke.exporter.positions import add_offset
from twostroke.exporter.quantize.samples import Reach, Sample, choose_samples

_LOGITS_EVERY = 4  # tokens, while calibrating


@dataclass(frozen=True)
class Calibration:
    inputs: dict[str, list[torch.Tensor]]  # by module: [tokens, width] in bf16
    routes: dict[str, list[torch.Tensor]]  # by bank of experts: [tokens, k], the chosen ones
    weights: dict[str, torch.Tensor]  # by module: each output's mean squared gradient. Empty unless asked for.
    held_out: list[Sample]
    own_tokens: int  # see Samples
    answers: list[NDArray[np.floating]]  # torch's logits for those, or an encoder's last hidden states


def calibrate(
    model: PreTrainedModel, tokenizer: Tokenizer | None, text: str | None, reach: Reach, with_gradients: bool
) -> Calibration:
    samples = choose_samples(tokenizer, text, readable_tokens(model), reach.positions)
    # A decoder's long sequence holds its short ones. An encoder's tokens differ with the length of the whole.
    seen = samples.seen if model.can_generate() else samples.seen + samples.short
    generator = torch.Generator().manual_seed(0)
    experts = {count_experts(module) for module in model.modules() if is_bank(module)}
    with computing_in_fp32(model) as twin:
        add_offset(twin, reach.offset)
        answers = [_yardstick(twin, sample) for sample in samples.held_out]
        recorder = _Recorder(twin, experts)
        if with_gradients:
            _prepare_for_gradients(twin)
        _thin_the_head(twin)
        counted = 0
        for sample in seen:
            with torch.set_grad_enabled(with_gradients), recorder.recording():
                answer = _answer(twin, sample)
            counted += len(answer)
            if with_gradients:
                answer.backward(_direction(answer.detach(), model.can_generate(), generator))
    weights = {name: total / counted for name, total in recorder.squared_gradients.items()}
    return Calibration(
        dict(recorder.inputs), dict(recorder.routes), weights, samples.held_out, samples.own_tokens, answers
    )


class _Recorder:
    """Hooks the layers that may be rounded. `experts` has the number of them in each bank."""

    def __init__(self, model: PreTrainedModel, experts: set[int]) -> None:
        self.inputs: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.routes: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.squared_gradients: dict[str, torch.Tensor] = {}  # [outputs], summed over the tokens
        self._is_recording = False
        for name, module in model.named_modules():
            is_router = getattr(module, "out_features", None) in experts  # its small errors would change the route
            if is_bank(module):
                module.register_forward_pre_hook(partial(self._record_bank, name))
            elif isinstance(module, torch.nn.Linear | Conv1D) and not is_router:
                module.register_forward_hook(partial(self._record, name))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the forward pass only: the backward pass runs each layer again."""
        self._is_recording = True
        yield
        self._is_recording = False

    def _record(self, name: str, _module: torch.nn.Module, given: tuple[torch.Tensor, ...], output: Any) -> None:
        if not self._is_recording or isinstance(output, tuple):  # such a layer is more than a product, as a router is
            return
        self.inputs[name].append(given[0].detach().flatten(0, -2).bfloat16())
        if output.requires_grad:
            output.register_hook(partial(self._add_gradient, name))

    def _record_bank(self, name: str, bank: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        if self._is_recording:
            rows, chosen = routed_rows(bank, given)
            self.inputs[name].append(rows.detach().bfloat16())
            self.routes[name].append(chosen)

    def _add_gradient(self, name: str, gradient: torch.Tensor) -> None:
        self.squared_gradients[name] = gradient.flatten(0, -2).square().sum(0) + self.squared_gradients.get(name, 0)


def _prepare_for_gradients(model: PreTrainedModel) -> None:
    """Each layer keeps only its inputs for the backward pass, and computes the rest again."""
    model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.requires_grad_() + 0)
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def _thin_the_head(model: PreTrainedModel) -> None:
    """Logits are large, so the head, once its whole input is recorded, gives them for only some of the tokens."""
    head: Any = model.get_output_embeddings()
    if model.can_generate() and head is not None:
        whole = head.forward
        head.forward = lambda hidden: whole(hidden[..., _LOGITS_EVERY - 1 :: _LOGITS_EVERY, :])


def _direction(answer: torch.Tensor, is_logits: bool, generator: torch.Generator) -> torch.Tensor:
    """A random one whose square averages to the loss's curvature: KL's, or an encoder's squared relative error's."""
    if not is_logits:
        sizes: torch.Tensor = answer.norm(dim=-1, keepdim=True)
        return torch.randn(answer.shape, generator=generator) / sizes
    direction = answer.softmax(-1)
    direction[range(len(answer)), direction.multinomial(1, generator=generator)[:, 0]] -= 1
    return direction


def _answer(model: PreTrainedModel, sample: Sample) -> torch.Tensor:
    ids = torch.tensor([sample.ids])
    given: dict[str, object] = {"input_ids": ids, "position_ids": torch.tensor(sample.positions)[None]}
    # Without a mask, transformers reads a jump in the positions as the start of another sequence.
    given["attention_mask"] = torch.ones_like(ids)
    runner = model if model.can_generate() else model.base_model
    if model.can_generate() or "use_cache" in inspect.signature(runner.forward).parameters:
        given["use_cache"] = False  # a layer that runs again for its gradients would add to the cache twice
    result = runner(**given)
    answer: torch.Tensor = result.logits if model.can_generate() else result.last_hidden_state
    return answer[0].float()


def _yardstick(model: PreTrainedModel, sample: Sample) -> NDArray[np.floating]:
    """Logits are kept until export ends, so in 16 bits. With each row's largest at 0, that moves KL by about 1e-6."""
    answer = _answer(model, sample)
    if model.can_generate():
        answer = answer.sub_(answer.amax(-1, keepdim=True)).half()
    return answer.numpy()
