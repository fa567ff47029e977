"""The experts kernels on one real layer, as a rate of reading the chosen experts' weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from benchmarks.gpu import experts_cases
from benchmarks.gpu.attention_speed import copy_bandwidth
from benchmarks.gpu.machine import Case, Machine

LAYER = experts_cases.SHAPES["Qwen3-30B-A3B"]


def experts(
    machine: Machine, layer: experts_cases.Case = LAYER, counts: Sequence[int] = (1, 32, 512)
) -> Iterator[Case]:
    bandwidth = copy_bandwidth(machine)
    for bits, tokens in product((0, 8, 4), counts):
        name = f"{tokens} tokens, {f'int{bits}' if bits else layer.dtype} weights"
        yield name, partial(_time, machine, replace(layer, tokens=tokens, bits=bits), bandwidth)


def _time(machine: Machine, case: experts_cases.Case, bandwidth: float) -> str:
    calls, _buffers, size = experts_cases.stage_for_timing(machine.device, case)
    microseconds = machine.microseconds(*(partial(machine.device.launch, call) for call in calls))
    return f"{microseconds:.1f} us, {size / 1e6:.0f} MB, share of a copy's rate {size / microseconds / bandwidth:.2f}"
