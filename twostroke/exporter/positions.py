"""Models that do not simply take position_ids from 0: they count their tokens themselves, or start further on.

A bundle's graphs take position_ids from 0 all the same, and work the model's own positions out from those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from transformers import PreTrainedModel

from twostroke.errors import UnsupportedModelError
from twostroke.exporter.length import Length
from twostroke.exporter.ops import Ops, copy_type, dims, replace
from twostroke.exporter.trace import counts_in, module_of


@dataclass(frozen=True)
class Numbering:
    """How a model numbers its tokens, as far as a few tokens show."""

    counted_in: str | None = None  # the first module that follows a count of the tokens, and not position_ids
    padding: int | None = None  # if set, positions start after this id, and skip that token, as RoBERTa's do

    @property
    def offset(self) -> int:
        return 0 if self.padding is None else self.padding + 1

    def shorten(self, stated: Length) -> Length:
        """A config states the size of the table of positions, with the rows before the first."""
        return stated.at_most(stated.tokens - self.offset, "its positions start after the padding token's id")


def find_padding(model: PreTrainedModel, differs_from: Callable[[int], str | None]) -> int | None:
    """The id that its positions start after, if any. `differs_from` names a module if they do not start there."""
    module = differs_from(0)
    if module is None:
        return None
    padding = getattr(model.config, "pad_token_id", None)
    if not isinstance(padding, int) or differs_from(padding + 1):
        raise UnsupportedModelError(f"it has a position offset that is not RoBERTa's (first seen in {module})")
    return padding


def add_offset(model: PreTrainedModel, offset: int) -> None:
    """From now on, the model takes position_ids from 0."""

    def add(_model: object, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return arguments, named | {"position_ids": named["position_ids"] + offset}

    if offset:
        model.register_forward_pre_hook(add, with_kwargs=True)


def replace_counts(graph: ir.Graph, numbering: Numbering) -> bool:
    """Puts position_ids in place of each `torch.arange` over the tokens, and returns whether there was one.

    The trace may have one that the probe did not see, because it matters only far into a sequence.
    """
    counts = counts_in(graph)
    if numbering.counted_in and not counts:
        raise _refusal(numbering.counted_in)
    token_ids, position_ids = graph.inputs[:2]
    for node in counts:
        start, _, step = node.inputs
        count = node.outputs[0]
        is_of_tokens = count.shape is not None and dims(count) in (dims(token_ids), dims(position_ids))
        if node.graph is not graph or not is_of_tokens or _number(start) is None or _number(step) != 1:
            raise _refusal(module_of(node))
        ops = Ops(graph, node)
        positions = ops.Cast(position_ids, to=count.dtype)
        copy_type(positions, count)
        replace(node, ops.Add(positions, start) if _number(start) else positions)
    graph.sort()
    return bool(counts)


def _number(value: ir.Value | None) -> float | None:
    """None unless it is a constant."""
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return None if tensor is None else float(tensor.numpy().item())


def _refusal(module: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"it counts positions itself, in a way that position_ids cannot replace (in {module})")
