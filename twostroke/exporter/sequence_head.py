"""Finds out whether a classifier's head reads the last token, and makes a packed trace read the same one."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from twostroke.bundle.packing import Tokens
from twostroke.exporter.eager import computing_in_fp32
from twostroke.exporter.loading.kinds import readable_tokens


@dataclass(frozen=True)
class LastToken:
    """A head that scores every token, and answers with the last one's scores."""

    module: str  # it gives [sequences, tokens, labels]
    skipped: int | None  # a token that does not count at the end. If there is no other, the first counts.


def find_last_token(model: PreTrainedModel) -> LastToken | None:
    """None for any other head."""
    padding = _padding_id(model)
    tokens = [token for token in range(3, 8) if token != padding]
    with computing_in_fp32(model) as twin:
        module = _scoring_module(twin, tokens, -1)
        if module is None:
            return None
        skips_padding = padding is not None and _scoring_module(twin, [*tokens, padding], -2) == module
    return LastToken(module, padding if skips_padding else None)


def edge_cases(model: PreTrainedModel, ids: list[int], vocab_size: int) -> list[list[Tokens]]:
    """Batches for the check, with the padding and end tokens in each place where a head may treat them apart."""
    config = model.config.get_text_config()
    ends = getattr(config, "eos_token_id", None)
    batches = []
    for token in dict.fromkeys([_padding_id(model), ends[0] if isinstance(ends, list) and ends else ends]):
        if isinstance(token, int) and 0 <= token < vocab_size:
            sequences = [[*ids, token, token], [token, token], [token, ids[0], token, *ids[1:]]]
            batches.append([Tokens(each, [0] * len(each)) for each in sequences])
    return batches


def score_each_token(model: PreTrainedModel, head: LastToken) -> None:
    """Changes a copy that is to be traced with each token as a sequence, so that its logits are the module's output.

    The head's own choice of a token, which counts along the batch, then drops out of the trace.
    """
    scores: list[torch.Tensor] = []

    def keep(_module: object, _inputs: object, output: torch.Tensor) -> None:
        scores.append(output)

    def answer(_module: object, _inputs: object, result: Any) -> None:
        result["logits"] = scores.pop()

    model.get_submodule(head.module).register_forward_hook(keep)
    model.register_forward_hook(answer)
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", None) is None:  # transformers would refuse more than one sequence
        config.pad_token_id = 0


def last_rows(head: LastToken, input_ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """[sequences] The index among the packed tokens of the one that the head reads."""
    last = offsets[1:].long() - 1
    if head.skipped is None:
        return last
    # The count of tokens that are not skipped reaches its value at a sequence's end on the last such token.
    counts = (input_ids != head.skipped).float().cumsum(0)
    before = (counts[None] < counts[last][:, None]).float().sum(1)
    return torch.maximum(before.long(), offsets[:-1].long())


def _padding_id(model: PreTrainedModel) -> int | None:
    """If it is a token that the model can read."""
    token = getattr(model.config.get_text_config(), "pad_token_id", None)
    return token if isinstance(token, int) and 0 <= token < readable_tokens(model) else None


def _scoring_module(model: PreTrainedModel, tokens: list[int], place: int) -> str | None:
    """The last module whose row for the token at `place` is the model's answer."""
    rows: list[tuple[str, torch.Tensor]] = []

    def record(name: str, _module: object, _inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.ndim == 3 and output.shape[:2] == (1, len(tokens)):
            rows.append((name, output[:, place]))

    hooks = [module.register_forward_hook(partial(record, name)) for name, module in model.named_modules()]
    logits = model(input_ids=torch.tensor([tokens]), return_dict=True).logits
    for hook in hooks:
        hook.remove()
    return next((name for name, row in reversed(rows) if torch.equal(row, logits)), None)
