"""The attention kernels beside torch's, on the batches that the runtime sends."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product

import torch

from benchmarks.gpu.attention_rivals import time_rivals
from benchmarks.gpu.attention_workload import Heads, Row, Workload
from benchmarks.gpu.machine import Case, Machine, against_target

Batches = Mapping[str, Sequence[Row]]

SHAPES = {"Llama-3-8B": Heads(32, 8, 128), "Llama-3.2-1B": Heads(32, 8, 64), "GPT-2": Heads(12, 12, 64)}
DECODE: Batches = {
    "32 on 8,192": [Row(1, 8192)] * 32,
    "1 on 131,072": [Row(1, 131_072)],
    "1 on 512": [Row(1, 512)],
    "1 on 8,192": [Row(1, 8192)],
    "32 on 512": [Row(1, 512)] * 32,
}
UNEVEN: Batches = {
    "1 on 131,072 beside 16 on 256": [Row(1, 131_072), *[Row(1, 256)] * 16],
    "32 on 256 to 8,192": [Row(1, 256 * count) for count in range(1, 33)],
    "a guess of 5 on 8,192": [Row(5, 8192)],
    "a guess of 5 on 131,072": [Row(5, 131_072)],
    "8 guesses of 1 to 8, on 4,096 to 32,768": [Row(count, 4096 * count) for count in range(1, 9)],
}
PREFILL: Batches = {
    "a first chunk of 512": [Row(512, 512)],
    "a chunk of 512 up to 2,048": [Row(512, 2048)],
    "a chunk of 512 up to 8,192": [Row(512, 8192)],
    "a chunk of 512 up to 32,768": [Row(512, 32_768)],
    "a chunk of 512 beside 7 decoding, on 2,048": [*[Row(1, 2048)] * 7, Row(512, 2048)],
    "4 prompts of 32 to 224": [Row(length, length) for length in (32, 96, 160, 224)],
    "a whole prompt of 4,096": [Row(4096, 4096)],
}

LARGE_CACHE = 256e6  # bytes, from which decoding should run at the memory's speed
BANDWIDTH_TARGET = 0.85
FLASH_TARGET = 0.9


def decode(machine: Machine, shapes: Mapping[str, Heads] = SHAPES, batches: Batches = DECODE) -> Iterator[Case]:
    bandwidth = copy_bandwidth(machine)
    print(f"A copy moves {bandwidth / 1e3:.0f} GB/s, reads and writes together.")
    for shape, batch in product(shapes, batches):
        yield f"{shape}, {batch}", partial(_time_decode, machine, shapes[shape], batches[batch], bandwidth)


def uneven_decode(machine: Machine) -> Iterator[Case]:
    """Ragged batches, and speculative decoding's few new tokens."""
    return decode(machine, batches=UNEVEN)


def prefill(machine: Machine, shapes: Mapping[str, Heads] = SHAPES, batches: Batches = PREFILL) -> Iterator[Case]:
    for shape, batch in product(shapes, batches):
        yield f"{shape}, {batch}", partial(_time_prefill, machine, shapes[shape], batches[batch])


def copy_bandwidth(machine: Machine) -> float:
    """Bytes a microsecond."""
    source = torch.randn(4 * machine.l2_bytes, device=machine.where)
    return 2 * source.nbytes / machine.microseconds(partial(torch.empty_like(source).copy_, source))


def _time_decode(machine: Machine, shape: Heads, rows: Sequence[Row], bandwidth: float) -> str:
    workload = Workload(machine, shape, rows)
    ours, rivals = _time_all(workload)
    share = workload.cache_bytes / ours / bandwidth
    verdict = against_target(share, BANDWIDTH_TARGET) if workload.cache_bytes >= LARGE_CACHE else f"{share:.2f}"
    figures = [_times(ours, rivals), f"{workload.cache_bytes / 1e6:.0f} MB, share of a copy's rate {verdict}"]
    if rivals:
        figures.append(f"speed-up on the best {against_target(min(rivals.values()) / ours, 1)}")
    return "; ".join(figures)


def _time_prefill(machine: Machine, shape: Heads, rows: Sequence[Row]) -> str:
    ours, rivals = _time_all(Workload(machine, shape, rows))
    figures = [_times(ours, rivals)]
    if "flash" in rivals:
        figures.append(f"speed-up on flash {against_target(rivals['flash'] / ours, FLASH_TARGET)}")
    if "cuDNN" in rivals:
        figures.append(f"on cuDNN {rivals['cuDNN'] / ours:.2f}")
    return "; ".join(figures)


def _time_all(workload: Workload) -> tuple[float, dict[str, float]]:
    ours = workload.time_ours()
    print(f"    ours {ours:.1f} us")  # in case a rival ends the process
    return ours, time_rivals(workload)


def _times(ours: float, rivals: dict[str, float]) -> str:
    return ", ".join([f"ours {ours:.1f} us", *(f"{name} {time:.1f}" for name, time in rivals.items())])
