"""The kernels beside torch. A result is checked before it is timed. The targets are set for an H100; a missed one is
reported, and is not a failure."""

import warnings
from functools import partial
from itertools import product

import numpy as np

from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import NotRunError, table
from benchmarks.gpu.sampling_cases import make_choices
from twostroke.plugins.binding import DTYPES, Attention, Sample

SHAPES = {"GPT-2": (12, 12, 64), "Llama-3-8B": (32, 8, 128)}  # heads, K/V heads, head size
PAGE_SIZE = 16
MAX_LENGTH = 8192  # the runtime passes a page table this wide, whatever the context
LARGE_READ = 256e6


def _verdict(ratio, target):
    return f"{ratio:.2f} ({'met' if ratio >= target else '**missed**'})"


class Workload:
    """fp16 attention for `batch` sequences of `length` tokens, the last `new` of them new: in scattered pages for our
    kernel, and dense for torch."""

    def __init__(self, machine, shape, batch, length, new):
        torch, self._device = machine.torch, machine.device
        self._machine, where = machine, self._device.name
        heads, kv_heads, size = SHAPES[shape]
        normal = partial(torch.randn, dtype=torch.float16, device=where)
        integers = {"dtype": torch.int32, "device": where}
        query, pages = 3 * normal(batch, new, heads, size), batch * length // PAGE_SIZE
        order = torch.randperm(pages, **integers)
        self._tensors = {
            "query": query,
            "output": torch.full_like(query, torch.nan),
            "query_offsets": torch.arange(batch + 1, **integers) * new,
            "cached_lengths": torch.full((batch,), length - new, **integers),
            "page_table": torch.zeros(batch, MAX_LENGTH // PAGE_SIZE, **integers),
            "workspace": torch.empty(self._device.kernels.attention_workspace(batch, heads, size) // 4, **integers),
        }
        self._tensors["page_table"][:, : length // PAGE_SIZE] = order.view(batch, -1)
        self._dense = [query.transpose(1, 2).contiguous()]
        for name in "key", "value":
            cache = self._tensors[f"{name}_cache"] = normal(pages, PAGE_SIZE, kv_heads, size)
            rows = cache[order].view(batch, length, kv_heads, size)
            self._tensors[name] = rows[:, -new:].contiguous()
            self._dense.append(rows.transpose(1, 2).contiguous())
        self.cache_bytes = 2 * cache.nbytes
        self._call = Attention(
            **{name: tensor.data_ptr() for name, tensor in self._tensors.items()},
            tokens=batch * new,
            sequences=batch,
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            dtype=DTYPES["fp16"],
            page_size=PAGE_SIZE,
            table_width=MAX_LENGTH // PAGE_SIZE,
            causal=1,
            scale=size**-0.5,
        )

    def _attend(self, query):
        attend = self._machine.torch.nn.functional.scaled_dot_product_attention
        _, keys, values = self._dense
        is_prefill = self._call.tokens > self._call.sequences
        return attend(query, keys, values, is_causal=is_prefill, enable_gqa=query.shape[1] > keys.shape[1])

    def ours(self):
        expected, output = self._attend(self._dense[0]).transpose(1, 2), self._tensors["output"]

        def check(when):
            # Both sides round weights and results to fp16: four roundings of 2^-11, on values of up to about 5.
            error = (output - expected).abs().max().item()
            require(error <= 1e-2, f"attention differs from torch's by {error:.3g} {when}, at {tuple(output.shape)}")

        self._device.launch(self._call)
        check("before timing")
        output.fill_(float("nan"))
        time = self._machine.microseconds(partial(self._device.launch, self._call))
        check("after replay")
        return time

    def theirs(self, *backends):
        """The fastest of those backends that take this shape, and its name."""
        from torch.nn.attention import SDPBackend, sdpa_kernel

        query, keys, _ = self._dense
        queries = [query]
        if query.shape[2] == 1 and query.shape[1] > keys.shape[1]:
            # A group's heads can pose as tokens, which suits the backends that know no groups.
            queries.append(query.view(len(query), keys.shape[1], -1, query.shape[3]))
        times = []
        for backend, each in product(backends, queries):
            with sdpa_kernel(getattr(SDPBackend, f"{backend.upper()}_ATTENTION")), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    self._attend(each)
                except RuntimeError:
                    continue
                times.append((self._machine.microseconds(partial(self._attend, each)), backend))
        if not times:
            raise NotRunError(f"torch has no {' or '.join(backends)} attention for this GPU")
        return min(times)


def decode_speed(machine, batches=(1, 4, 32), contexts=(128, 512, 2048, 8192), copy_bytes=2**29):
    """Decode attention"""
    source = machine.torch.zeros(copy_bytes, dtype=machine.torch.uint8, device=machine.device.name)
    bandwidth = 2 * copy_bytes / machine.microseconds(partial(source.clone().copy_, source))
    rows = []
    for shape, batch, context in product(SHAPES, batches, contexts):
        workload = Workload(machine, shape, batch, context, 1)
        ours, (theirs, backend) = workload.ours(), workload.theirs("flash", "efficient", "cudnn")
        share = _verdict(workload.cache_bytes / ours / bandwidth, 0.8) if workload.cache_bytes >= LARGE_READ else ""
        times = f"{ours:.1f}", f"{theirs:.1f} ({backend})", _verdict(theirs / ours, 1)
        rows.append([shape, batch, context, f"{workload.cache_bytes / 1e6:.1f}", *times, share])
    header = ["Heads", "Batch", "Context", "Cache MB", "Ours µs", "torch µs", "Speed-up (1)", "Share of copy (0.8)"]
    return f"fp16. A copy moves {bandwidth / 1e3:.0f} GB/s, reads and writes together.\n\n{table(header, rows)}"


def prefill_speed(machine, lengths=(512, 1024, 2048, 4096, 8192)):
    """Prefill attention"""
    rows = []
    for shape, length in product(SHAPES, lengths):
        workload = Workload(machine, shape, 1, length, length)
        ours, theirs = workload.ours(), workload.theirs("flash")[0]
        rows.append([shape, length, f"{ours:.1f}", f"{theirs:.1f}", _verdict(theirs / ours, 0.9)])
    header = ["Heads", "Tokens", "Ours µs", "torch flash µs", "Speed-up (0.9)"]
    return f"fp16, causal, one sequence. Ours also writes the cache.\n\n{table(header, rows)}"


def _sorted_probabilities(logits, top_k, top_p):
    scores, order = logits.sort(descending=True)
    probabilities = scores[:, : top_k or None].softmax(-1)
    return probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0), order


def _sample_by_sorting(logits, top_k, top_p):
    probabilities, order = _sorted_probabilities(logits, top_k, top_p)
    # The draw that torch.multinomial makes, without its checks.
    return order.gather(1, (probabilities / probabilities.clone().exponential_()).argmax(-1, keepdim=True))


def sampling_speed(machine, vocabs=(50_257, 151_936), batches=(1, 32)):
    """Sampling"""
    torch, device, rows = machine.torch, machine.device, []
    for vocab, batch, (top_k, top_p) in product(vocabs, batches, [(50, 1.0), (0, 0.9), (50, 0.9)]):
        logits = 3 * torch.randn(batch, vocab, device=device.name)
        choices = device.put(make_choices(batch, seed=range(batch), temperature=1, top_k=top_k, top_p=top_p))
        tokens = device.put(np.full(batch, -9, np.int32))
        workspace = device.put(np.zeros(device.kernels.sample_workspace(batch, vocab), np.uint8))
        call = Sample(logits.data_ptr(), choices.address, None, tokens.address, workspace.address, batch, vocab)
        device.launch(call)
        probabilities, order = _sorted_probabilities(logits.double(), top_k, top_p)
        for token, shares, ranked in zip(tokens.read().tolist(), probabilities, order, strict=True):
            require(token in ranked[: len(shares)][shares > 0], f"drew {token}, which top-k and top-p rule out")
        ours = machine.microseconds(partial(device.launch, call))
        theirs = machine.microseconds(partial(_sample_by_sorting, logits, top_k, top_p))
        rows.append([vocab, batch, top_k, top_p, f"{ours:.1f}", f"{theirs:.1f}", _verdict(theirs / ours, 3)])
    return table(["Vocabulary", "Rows", "Top-k", "Top-p", "Ours µs", "torch sort µs", "Speed-up (3)"], rows)
