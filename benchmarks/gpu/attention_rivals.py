"""torch's attention backends on a workload, each in the fastest form that it takes. None pays for writing a cache."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from benchmarks.gpu.attention_workload import TOLERANCE, Workload, visible
from benchmarks.gpu.devices import WrongResultError, require
from twostroke.errors import summary

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_MOST_PADDING = 4  # times the real keys. Past that, a backend that needs padding cannot be the best.


class Form(NamedTuple):
    """One way to put the workload to torch."""

    keys: torch.Tensor
    values: torch.Tensor
    attend: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of keys and values
    last_tokens: Callable[[torch.Tensor], torch.Tensor]  # from its result to [sequences, heads, size]


def time_rivals(workload: Workload) -> dict[str, float]:
    """Microseconds, for each backend that takes the workload and gives its answer. It prints why the others do not."""
    times = {}
    for name, backend in BACKENDS.items():
        found, reasons = [], []
        for make in _forms(workload, name):
            try:
                with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                    found.append(_time(workload, make()))
            except (RuntimeError, WrongResultError) as error:
                reasons.append(summary(error)[:120])
        if found:
            times[name] = min(found)
        else:
            print(f"    without {name}: {'; '.join(dict.fromkeys(reasons)) or 'the padding would be vast'}")
    return times


def _time(workload: Workload, form: Form) -> float:
    expected = workload.expected[workload.query_offsets[1:] - 1]
    error = (form.last_tokens(form.attend(form.keys, form.values)) - expected).abs().max().item()
    require(error <= TOLERANCE, f"it differs from fp32 by {error:.3g}")
    works = [partial(form.attend, form.keys.clone(), form.values.clone()) for _ in range(workload.copies)]
    return workload.machine.microseconds(*works)


def _forms(workload: Workload, backend: str) -> Iterator[Callable[[], Form]]:
    rows = workload.rows
    is_even = len(set(rows)) == 1
    is_grouped = workload.shape.heads > workload.shape.kv_heads
    if backend == "flash" and not is_even:
        yield partial(_packed, workload)
        return
    if len(rows) * max(row.length for row in rows) > _MOST_PADDING * sum(row.length for row in rows):
        return
    yield lambda: _dense(workload, **_causal_mask(workload, backend))
    if is_grouped and all(row.new == 1 for row in rows):
        yield partial(_heads_as_tokens, workload)
    if is_even and backend != "flash" and 1 < rows[0].new < rows[0].length:
        # torch gives these a causal mask on a cache only as a tensor, which slows them. With no mask they do more
        # arithmetic than the workload needs, so the time is no better than their own causal kernels could give.
        yield partial(_dense, workload)


def _causal_mask(workload: Workload, backend: str) -> dict[str, object]:
    """The arguments that ask for it."""
    first = workload.rows[0]
    if len(set(workload.rows)) == 1:
        if first.new == 1:
            return {}
        if first.new == first.length:
            return {"is_causal": True}
        if backend == "flash":
            return {"attn_mask": causal_lower_right(first.new, first.length)}
    return {"attn_mask": _additive_mask(workload)}


def _additive_mask(workload: Workload) -> torch.Tensor:
    """[sequences, 1, new, length], for sequences that are padded at their ends."""
    rows = workload.rows
    shape = (len(rows), 1, max(row.new for row in rows), max(row.length for row in rows))
    mask = workload.keys[0].new_zeros(shape)
    for own, row in zip(mask, rows, strict=True):
        own[0, :, row.length :] = -torch.inf
        own[0, : row.new, : row.length].masked_fill_(~visible(row, mask.device), -torch.inf)
    return mask


def _padded(sequences: list[torch.Tensor]) -> torch.Tensor:
    """[sequences, heads, tokens, size]"""
    return pad_sequence(sequences, batch_first=True).transpose(1, 2).contiguous()


def _dense(workload: Workload, **mask: object) -> Form:
    is_grouped = workload.shape.heads > workload.shape.kv_heads
    attend = partial(scaled_dot_product_attention, _padded(workload.queries), enable_gqa=is_grouped, **mask)

    def last_tokens(output: torch.Tensor) -> torch.Tensor:
        return torch.stack([own[:, row.new - 1] for own, row in zip(output, workload.rows, strict=True)])

    return Form(_padded(workload.keys), _padded(workload.values), attend, last_tokens)


def _heads_as_tokens(workload: Workload) -> Form:
    """In decoding, a group's heads can pose as tokens, which suits the backends that know no groups."""
    query = torch.cat(workload.queries).unflatten(1, (workload.shape.kv_heads, -1))
    mask = None if len(set(workload.rows)) == 1 else _additive_mask(workload).repeat(1, 1, query.shape[2], 1)
    attend = partial(scaled_dot_product_attention, query, attn_mask=mask)
    return Form(_padded(workload.keys), _padded(workload.values), attend, lambda output: output.flatten(1, 2))


def _packed(workload: Workload) -> Form:
    """Flash attention over sequences of unequal lengths, with no padding. Its public wrapper varies by release."""
    rows = workload.rows
    query = torch.cat(workload.queries)
    offsets = workload.query_offsets, workload.integers([0, *accumulate(row.length for row in rows)])
    longest = max(row.new for row in rows), max(row.length for row in rows)

    def attend(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        settings = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False}
        return torch.ops.aten._flash_attention_forward(query, keys, values, *offsets, *longest, **settings)[0]

    return Form(torch.cat(workload.keys), torch.cat(workload.values), attend, lambda out: out[offsets[0][1:] - 1])
