"""Finds out, by running an encoder as it is, how it may be batched: with padding, with equal lengths only, or not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from twostroke.bundle import names
from twostroke.bundle.packing import positions
from twostroke.bundle.reference import relative_error
from twostroke.errors import UnsupportedModelError, summary
from twostroke.exporter.eager import computing_in_fp32
from twostroke.exporter.encoder_outputs import outputs_of
from twostroke.exporter.length import Length, stated_length
from twostroke.exporter.loading.kinds import head_of, readable_tokens, takes

_TOKENS = 21
_RAGGED = (_TOKENS, 12, 7, 1)
_ROUNDING = 5e-5  # of an output's scale. It is below the check's tolerance, which a smaller effect passes.

Outputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class PaddedFit:
    takes_padding: bool  # if not, padding changes its answers
    takes_positions: bool  # whether position_ids from packing.positions are those that it would count itself
    padding_position: int | None
    length: Length
    outputs: list[str]


def probe_padded(model: PreTrainedModel) -> PaddedFit:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(readable_tokens(model), (len(_RAGGED), _TOKENS), generator=generator)
    ids[ids == padding_id(model)] = int(padding_id(model) == 0)
    with computing_in_fp32(model) as twin:
        with _PositionTables() as tables:
            first = _run(twin, ids[:1])
        for name, tensor in first.items():
            by_text = name == names.LOGITS and head_of(type(model)) == "sequence"
            if tensor.shape[:-1] != ((1,) if by_text else (1, _TOKENS)):
                raise UnsupportedModelError(f"it does not give one row for each token ({name})")
        if not _agree(_run(twin, ids[:1]), first):
            raise UnsupportedModelError("it gives another answer each time that it runs")
        if not _batch_is_its_rows(twin, ids, [_TOKENS] * len(ids)):
            raise UnsupportedModelError("a text's answer depends on the other texts in its batch")
        takes_padding = takes(model, "attention_mask") and _batch_is_its_rows(twin, ids, _RAGGED)
        numberings = _numberings(twin, ids[0])
    stated = stated_length(model)
    return PaddedFit(
        takes_padding=takes_padding,
        takes_positions=bool(numberings),
        padding_position=numberings[0] if numberings else None,
        length=Length(min([stated.tokens, *tables.lengths]), stated.reason),
        outputs=list(first),
    )


def padding_id(model: PreTrainedModel) -> int:
    stated = getattr(model.config, "pad_token_id", None)
    return stated if isinstance(stated, int) and 0 <= stated < readable_tokens(model) else 0


def _run(
    twin: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor | None = None, places: torch.Tensor | None = None
) -> Outputs:
    if mask is None:
        mask = torch.ones_like(ids)
    try:
        return outputs_of(twin, ids, places=places, mask=mask if takes(twin, "attention_mask") else None)
    except Exception as error:
        raise UnsupportedModelError(
            f"it fails on a batch of token ids ({list(ids.shape)}: {summary(error)})"
        ) from error


def _agree(found: Outputs, expected: Outputs) -> bool:
    return all(relative_error(found[name].numpy(), expected[name].numpy()) <= _ROUNDING for name in expected)


def _batch_is_its_rows(twin: PreTrainedModel, ids: torch.Tensor, lengths: Sequence[int]) -> bool:
    is_real = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
    together = _run(twin, ids.where(is_real, padding_id(twin)), is_real.long())
    for row, length in enumerate(lengths):
        own = {name: x[None, row, :length] if x.ndim == 3 else x[None, row] for name, x in together.items()}
        if not _agree(own, _run(twin, ids[None, row, :length])):
            return False
    return True


def _numberings(twin: PreTrainedModel, ids: torch.Tensor) -> list[int | None]:
    """The values of `padding` with which packing.positions changes nothing."""
    if not takes(twin, "position_ids") and not takes(twin, "kwargs"):
        return []
    ids = ids.clone()
    ids[3] = padding_id(twin)  # it may not count as a position
    expected = _run(twin, ids[None])
    fitting = []
    for padding in (None, padding_id(twin)):
        places = torch.tensor(positions(ids.tolist(), padding))
        if _agree(_run(twin, ids[None], places=places[None]), expected):
            fitting.append(padding)
    return fitting


class _PositionTables(TorchFunctionMode):
    """Notes how many tokens each table has room for, if a text's tokens read consecutive rows of it."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.nn.functional.embedding:
            rows = args[0].flatten()
            table = args[1]
            if len(rows) == _TOKENS and (rows.diff() == 1).all():
                self.lengths.append(len(table) - int(rows[0]))
        return func(*args, **(kwargs or {}))
