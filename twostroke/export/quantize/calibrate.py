"""What quantization needs from the torch model: each layer's inputs, how much its outputs matter, and a yardstick."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from twostroke.errors import TwostrokeError
from twostroke.export.eager import computing_in_fp32
from twostroke.export.experts import is_bank
from twostroke.export.length import stated_length
from twostroke.export.source import readable_tokens

_WINDOW = 256  # tokens in a sequence
_MOST_TOKENS, _LEAST_TOKENS = 8192, 320
_HELD_OUT = 0.2, 512  # the share of the text that only measures the loss, and the most tokens of it


@dataclass(frozen=True)
class Calibration:
    inputs: dict[str, list[torch.Tensor]]  # by module: [tokens, width] in bf16
    routes: dict[str, list[torch.Tensor]]  # by bank of experts: [tokens, k], the chosen ones
    weights: dict[str, torch.Tensor]  # by module: each output's mean squared gradient. Empty unless asked for.
    held_out: list[list[int]]
    answers: list[NDArray[np.float32]]  # torch's logits for those, or an encoder's last hidden states


def calibrate(
    model: PreTrainedModel, tokenizer: Tokenizer | None, text: str | None, with_gradients: bool
) -> Calibration:
    window = min(_WINDOW, stated_length(model).tokens - 2)  # RoBERTa's positions start at 2
    seen, held_out = _sequences(tokenizer, text, readable_tokens(model), window)
    inputs: dict[str, list[torch.Tensor]] = defaultdict(list)
    routes: dict[str, list[torch.Tensor]] = defaultdict(list)
    weights: dict[str, Any] = defaultdict(float)
    generator, tokens = torch.Generator().manual_seed(0), sum(map(len, seen))

    def watch(name: str) -> Callable[..., None]:
        def add_gradient(gradient: torch.Tensor) -> None:
            weights[name] += gradient.flatten(0, -2).square().sum(0) / tokens

        def record(module: torch.nn.Module, given: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            inputs[name].append(given[0].detach().flatten(0, -2).bfloat16())
            if is_bank(module):
                routes[name].append(given[1].detach())
            elif output.requires_grad:
                output.register_hook(add_gradient)

        return record

    experts = {len(module.get_parameter("down_proj")) for module in model.modules() if is_bank(module)}
    with computing_in_fp32(model) as twin:
        answers = [_answer(twin, ids).numpy() for ids in held_out]
        for name, module in twin.named_modules():
            is_router = getattr(module, "out_features", None) in experts  # its small errors would change the route
            if (isinstance(module, torch.nn.Linear | Conv1D) and not is_router) or is_bank(module):
                module.register_forward_hook(watch(name))
        twin.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.requires_grad_(with_gradients) + 0)
        for ids in seen:
            with torch.set_grad_enabled(with_gradients):
                answer = _answer(twin, ids)
            # Directions whose squares average to the loss's curvature: KL's, or an encoder's squared relative error's.
            if with_gradients and model.can_generate():
                direction = answer.softmax(-1)
                direction[range(len(ids)), direction.multinomial(1, generator=generator)[:, 0]] -= 1
                answer.backward(direction)
            elif with_gradients:
                answer.backward(torch.randn(answer.shape, generator=generator) / answer.norm(dim=-1, keepdim=True))
    return Calibration(dict(inputs), dict(routes), dict(weights), held_out, answers)


def _answer(model: PreTrainedModel, ids: list[int]) -> torch.Tensor:
    given = torch.tensor([ids])
    result = model(input_ids=given, use_cache=False) if model.can_generate() else model.base_model(input_ids=given)
    answer: torch.Tensor = result.logits if model.can_generate() else result.last_hidden_state
    return answer[0].float()


def _sequences(
    tokenizer: Tokenizer | None, text: str | None, vocab_size: int, window: int
) -> tuple[list[list[int]], list[list[int]]]:
    if tokenizer is None:
        if text is not None:
            raise TwostrokeError("a calibration text needs a tokenizer, and the model has none. Pass tokenizer=.")
        ids, before, after = np.random.default_rng(0).integers(vocab_size, size=2048).tolist(), [], []
    else:
        if text is None:
            text = resources.files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")
        encoded = tokenizer.encode(text[: 32 * _MOST_TOKENS])
        own = [index for index, special in enumerate(encoded.special_tokens_mask) if not special]
        if len(own) < _LEAST_TOKENS:
            raise TwostrokeError(f"the calibration text has {len(own)} tokens. Give it at least {_LEAST_TOKENS}.")
        before, after = encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]  # each sequence gets these, as any text does
        ids = [token for token in encoded.ids[own[0] : own[-1] + 1] if token < vocab_size][:_MOST_TOKENS]
    cut, step = len(ids) - min(int(_HELD_OUT[0] * len(ids)), _HELD_OUT[1]), window - len(before) - len(after)
    seen, held_out = (
        [before + part[i : i + step] + after for i in range(0, len(part), step)] for part in (ids[:cut], ids[cut:])
    )
    return seen, held_out
