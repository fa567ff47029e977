"""Runs the torch model as it is, to learn what it does and to record what it answers."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from twostroke.bundle.reference import Case, Reference, logit_scale
from twostroke.errors import UnsupportedModelError
from twostroke.export.source import sharing_copy


def logits_of(
    model: PreTrainedModel, token_ids: torch.Tensor, positions: torch.Tensor | None, rows: torch.Tensor, **extra: object
) -> torch.Tensor:
    """The [rows, vocab] logits of one sequence of [tokens], without a cache."""
    inputs = {"input_ids": token_ids[None].long(), "use_cache": False, "return_dict": True, **extra}
    if positions is not None:
        inputs["position_ids"] = positions[None].long()
    selects_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
    logits: torch.Tensor = (
        model(**inputs, logits_to_keep=rows).logits if selects_rows else model(**inputs).logits[:, rows]
    )
    return logits.squeeze(0).float()


@contextmanager
def computing_in_fp32(model: PreTrainedModel) -> Iterator[PreTrainedModel]:
    """A twin that widens each 16-bit weight as it is read, so that the model is never held in fp32 as a whole."""
    twin = sharing_copy(model)
    for module in list(twin.modules()):
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                if isinstance(module, torch.nn.Embedding) and type(module).forward is torch.nn.Embedding.forward:
                    module.register_forward_hook(lambda _module, _inputs, rows: rows.float())
                elif isinstance(tensor, torch.nn.Parameter):
                    parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
                else:
                    setattr(module, name, tensor.float())
    with torch.no_grad():
        yield twin


def record_reference(model: PreTrainedModel, cases: list[Case]) -> Reference:
    def run(runner: PreTrainedModel, case: Case) -> np.ndarray:
        token_ids, positions, rows = map(torch.tensor, (case.token_ids, case.position_ids, case.logit_indices))
        # Without a mask, transformers reads a jump in the positions as the start of another sequence.
        mask = torch.ones(1, len(token_ids), dtype=torch.long)
        logits = logits_of(runner, token_ids, positions, rows.long(), attention_mask=mask).numpy()
        if not np.isfinite(logits.max(axis=1)).all():
            advice = ", so it needs bf16 or fp32 in place of fp16" * (model.dtype == torch.float16)
            raise UnsupportedModelError(f"it gives NaN or infinite logits in torch{advice}")
        return logits

    with computing_in_fp32(model) as twin:
        exact = [run(twin, case) for case in cases]
        native = exact if model.dtype == torch.float32 else [run(model, case) for case in cases]
    wide, narrow = np.concatenate(exact), np.concatenate(native)
    scale = logit_scale(wide)
    errors = np.abs(narrow - wide).max(axis=1, where=np.abs(wide) <= scale[:, None], initial=0) / scale
    return Reference(cases, exact, errors)


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()
