"""One attention call to time: its tensors, its answer, and our kernel's time."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Machine
from twostroke.plugins.binding import DTYPES, Attention

PAGE_SIZE = 16
TABLE_WIDTH = 131_072 // PAGE_SIZE  # the runtime's page table is as wide as the model's context
# Weights and results are rounded to fp16, by 2^-11, and values reach about 5.
TOLERANCE = 1e-2
_L2_FILLS = 4  # between two reads of the same keys


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    size: int


class Row(NamedTuple):
    """One sequence of a batch."""

    new: int  # tokens
    length: int  # with the new tokens


class Workload:
    """fp16, causal. A timing goes round `copies` of its keys and values, so that it never finds them in L2."""

    def __init__(self, machine: Machine, shape: Heads, rows: Sequence[Row]) -> None:
        self.machine = machine
        self.shape = shape
        self.rows = rows
        normal = partial(torch.randn, dtype=torch.float16, device=machine.where)
        # For each sequence, [tokens, heads, size]. Large queries make attention sharp, so that a wrong mask shows.
        self.queries = [3 * normal(row.new, shape.heads, shape.size) for row in rows]
        self.keys = [normal(row.length, shape.kv_heads, shape.size) for row in rows]
        self.values = [normal(row.length, shape.kv_heads, shape.size) for row in rows]
        self.expected = torch.cat(list(map(_attend, self.queries, self.keys, self.values)))
        self.query_offsets = self.integers([0, *accumulate(row.new for row in rows)])
        self.cache_bytes = 2 * sum(keys.nbytes for keys in self.keys)
        self.copies = -(-_L2_FILLS * machine.l2_bytes // self.cache_bytes)

    def integers(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.machine.where)

    def time_ours(self) -> float:
        """Checked as it is launched, and again as it is replayed."""
        device = self.machine.device
        tensors = self._paged()
        rotated = ("key", "value", "key_cache", "value_cache")
        copies = [{name: tensors[name].clone() for name in rotated} for _ in range(self.copies)]
        calls = [self._call(tensors | copy) for copy in copies]
        output = tensors["output"]

        def check(when: str) -> None:
            error = (output - self.expected).abs().max().item()
            require(error <= TOLERANCE, f"attention differs from fp32 by {error:.3g} {when}")
            output.fill_(torch.nan)

        device.launch(calls[0])
        check("before timing")
        microseconds = self.machine.microseconds(*(partial(device.launch, call) for call in calls), is_warm=True)
        check("after replay")
        return microseconds

    def _paged(self) -> dict[str, torch.Tensor]:
        """By the call's names for them. Each sequence's pages are scattered."""
        where = self.machine.where
        query = torch.cat(self.queries)
        counts = [-(-row.length // PAGE_SIZE) for row in self.rows]
        pages = torch.randperm(sum(counts), device=where).split(counts)
        page_table = torch.zeros(len(self.rows), TABLE_WIDTH, dtype=torch.int32, device=where)
        for line, own in zip(page_table, pages, strict=True):
            line[: len(own)] = own
        workspace = self.machine.device.kernels.attention_workspace(len(self.rows), self.shape.heads, self.shape.size)
        tensors = {
            "query": query,
            "output": torch.full_like(query, torch.nan),
            "query_offsets": self.query_offsets,
            "cached_lengths": self.integers([row.length - row.new for row in self.rows]),
            "page_table": page_table,
            "workspace": torch.empty(workspace, dtype=torch.uint8, device=where),
        }
        for name, sequences in ("key", self.keys), ("value", self.values):
            cache = query.new_full((sum(counts), PAGE_SIZE, self.shape.kv_heads, self.shape.size), torch.nan)
            for row, own, tokens in zip(self.rows, pages, sequences, strict=True):
                cached = torch.arange(row.length - row.new, device=where)
                cache[own[cached // PAGE_SIZE], cached % PAGE_SIZE] = tokens[: len(cached)]
            tensors[f"{name}_cache"] = cache
            tensors[name] = torch.cat([tokens[-row.new :] for row, tokens in zip(self.rows, sequences, strict=True)])
        return tensors

    def _call(self, tensors: dict[str, torch.Tensor]) -> Attention:
        return Attention(
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            tokens=len(tensors["query"]),
            sequences=len(self.rows),
            heads=self.shape.heads,
            kv_heads=self.shape.kv_heads,
            head_size=self.shape.size,
            dtype=DTYPES["fp16"],
            page_size=PAGE_SIZE,
            table_width=TABLE_WIDTH,
            causal=1,
            scale=self.shape.size**-0.5,
        )


def visible(row: Row, where: torch.device) -> torch.Tensor:
    """[new, length] Whether a new token sees a key."""
    return torch.ones(row.new, row.length, dtype=torch.bool, device=where).tril(row.length - row.new)


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """One sequence, in fp32."""
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("thgd,shd->hgts", grouped, keys.float()) * keys.shape[2] ** -0.5
    scores.masked_fill_(~visible(Row(len(queries), len(keys)), keys.device), -torch.inf)
    return torch.einsum("hgts,shd->thgd", scores.softmax(-1), values.float()).flatten(1, 2)
