"""The sampling kernels beside a sort in torch. Both find the logits in L2, as they would after the last product."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np
import torch

from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Case, Machine, against_target
from benchmarks.gpu.sampling_cases import make_choices
from twostroke.plugins.binding import Sample

TARGET = 3
FILTERS = [(50, 1.0), (0, 0.9), (50, 0.9)]  # top-k and top-p


def sampling(machine: Machine, vocabs: Sequence[int] = (151_936, 50_257)) -> Iterator[Case]:
    for vocab, rows, (top_k, top_p) in product(vocabs, (1, 32), FILTERS):
        name = f"{rows} x {vocab:,} logits, top_k={top_k}, top_p={top_p}"
        yield name, partial(_time, machine, rows, vocab, top_k, top_p)


def _time(machine: Machine, rows: int, vocab: int, top_k: int, top_p: float) -> str:
    device = machine.device
    logits = 3 * torch.randn(rows, vocab, device=machine.where)
    choices = device.put(make_choices(rows, seed=range(rows), temperature=1, top_k=top_k, top_p=top_p))
    tokens = torch.empty(rows, dtype=torch.int32, device=machine.where)
    workspace = device.put(np.zeros(device.kernels.sample_workspace(rows, vocab), np.uint8))
    call = Sample(logits.data_ptr(), choices.address, None, tokens.data_ptr(), workspace.address, rows, vocab)
    device.launch(call)
    tokens.fill_(-9)  # so that what is checked is the replay's
    ours = machine.microseconds(partial(device.launch, call), is_warm=True)

    probabilities, order = _sorted_probabilities(logits.double(), top_k, top_p)
    for token, shares, ranked in zip(tokens.tolist(), probabilities, order, strict=True):
        require(token in ranked[: len(shares)][shares > 0], f"drew {token}, which top-k and top-p rule out")
    theirs = machine.microseconds(partial(_sample_by_sorting, logits, top_k, top_p))
    return f"ours {ours:.1f} us, a sort {theirs:.1f}; speed-up {against_target(theirs / ours, TARGET)}"


def _sorted_probabilities(logits: torch.Tensor, top_k: int, top_p: float) -> tuple[torch.Tensor, torch.Tensor]:
    scores, order = logits.sort(descending=True)
    probabilities = scores[:, : top_k or None].softmax(-1)
    return probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0), order


def _sample_by_sorting(logits: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    probabilities, order = _sorted_probabilities(logits, top_k, top_p)
    # The draw that torch.multinomial makes, without its checks.
    return order.gather(1, (probabilities / probabilities.clone().exponential_()).argmax(-1, keepdim=True))
