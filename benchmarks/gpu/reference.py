"""A random Llama in transformers, and the judgement of logits and tokens against it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from benchmarks.gpu.devices import require
from benchmarks.gpu.step_time import without_cudnn
from twostroke.bundle.manifest import DType
from twostroke.checker.figures import FP32_TOLERANCE
from twostroke.checker.tolerances import GPU_MARGIN
from twostroke.runtime.options import resolve
from twostroke.runtime.sampling import Choice, Policy, Scores, candidates, choose, constrain

TORCH_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Reference:
    """`model` computes in the dtype. The truth is the same weights, computed in fp32."""

    def __init__(self, config: Mapping[str, Any], dtype: DType, where: str) -> None:
        torch.manual_seed(0)
        torch.set_float32_matmul_precision("highest")  # some images turn TF32 on
        self.model = _llama(config, TORCH_TYPES[dtype], where)
        # transformers' own weights attend almost uniformly, which would hide a wrong position or page.
        for parameter in self.model.parameters():
            if parameter.ndim == 2:
                parameter.normal_(0, 1.3 * parameter.shape[1] ** -0.5)
            else:
                parameter.normal_(1, 0.2)
        self._exact = self.model
        if dtype != "fp32":
            self._exact = _llama(config, torch.float32, where)
            self._exact.load_state_dict(self.model.state_dict())

    def check_logits(self, token_ids: Sequence[int], found: Scores) -> float:
        """Of the last tokens. Returns the error, as a share of what is allowed."""
        expected, allowed = self._logits(token_ids, len(found))
        error = float(np.abs(found - expected).max())
        require(error <= allowed, f"after {len(token_ids):,} tokens, logits err by {error:.3g}, over {allowed:.3g}")
        return error / allowed

    def check_tokens(self, prompt: list[int], tokens: list[int], options: dict[str, Any]) -> int:
        """Each must be the host sampler's choice from logits within the tolerance of transformers', given the tokens
        before it. Returns how many are its choice from transformers' very logits."""
        rows, allowed = self._logits(prompt + tokens[:-1], len(tokens))
        policy = Policy(resolve({}, options, rows.shape[1]), len(prompt), len(prompt) + options["max_new_tokens"])
        equal = 0
        for index, (logits, token) in enumerate(zip(rows, tokens, strict=True)):
            choice = policy.next_choice(prompt + tokens[:index])
            expected = choose(logits.copy(), choice)
            equal += token == expected
            is_right = token == expected or _is_within_rounding(token, logits, choice, allowed)
            require(is_right, f"new token {index} after a prompt of {len(prompt):,} is {token}, not {expected}")
        return equal

    def _logits(self, token_ids: Sequence[int], rows: int) -> tuple[Scores, float]:
        """The last rows, and the error that parity would allow in them."""
        inputs = torch.tensor([token_ids], device=self.model.device)
        with without_cudnn():
            exact = self._exact(inputs, logits_to_keep=rows, use_cache=False).logits[0]
            allowed = FP32_TOLERANCE * exact.abs().max()
            if self.model is not self._exact:
                rounded = self.model(inputs, logits_to_keep=rows, use_cache=False).logits[0]
                allowed += GPU_MARGIN * (rounded - exact).abs().max()
        require(allowed.isfinite(), "transformers' own logits are not finite")
        return exact.cpu().numpy(), allowed.item()


def _llama(config: Mapping[str, Any], dtype: torch.dtype, where: str) -> LlamaForCausalLM:
    with torch.device(where):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**deepcopy(config)), dtype=dtype)
    return model.eval().requires_grad_(False)


def _is_within_rounding(token: int, logits: Scores, choice: Choice, error: float) -> bool:
    """Whether logits that err by this much could give the token. A draw goes through the tokens in order of id."""
    ids = np.arange(len(logits))

    def favouring(favoured: np.ndarray) -> Scores:
        return logits + np.where(favoured, error, -error).astype(np.float32)

    if not choice.temperature:
        return choose(favouring(ids == token), choice) == token
    cuts = np.clip([choice.top_p - error, choice.top_p, choice.top_p + error], 0, 1).tolist()
    scores = favouring(ids == token)
    constrain(scores, choice)
    kept, _ = candidates(scores, choice.temperature, choice.top_k, cuts[-1], choice.min_p)
    earliest = min(choose(favouring(ids <= token), choice._replace(top_p=cut)) for cut in cuts)
    latest = max(choose(favouring(ids >= token), choice._replace(top_p=cut)) for cut in cuts)
    return token in kept and earliest <= token <= latest
