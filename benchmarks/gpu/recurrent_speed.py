"""The convolution and the gated delta rule on one real layer of each kind, beside the rate of a copy."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product

from benchmarks.gpu.attention_speed import BANDWIDTH_TARGET, copy_bandwidth
from benchmarks.gpu.machine import Case, Machine, against_target
from benchmarks.gpu.recurrent_cases import SHAPES, Batch

BATCHES = {
    "1 decoding": (1,),
    "32 decoding": (1,) * 32,
    "a chunk of 512": (512,),
    "a chunk of 512 beside 7 decoding": (1,) * 7 + (512,),
}
LARGE_STATE = 64e6  # bytes read and written, from which decoding should run at the memory's speed
MOST_POOLS = 256


def recurrent(
    machine: Machine, shapes: Mapping[str, Batch] = SHAPES, batches: Mapping[str, tuple[int, ...]] = BATCHES
) -> Iterator[Case]:
    bandwidth = copy_bandwidth(machine)
    for batch, shape in product(batches, shapes):
        yield f"{shape}, {batch}", partial(_time, machine, replace(shapes[shape], new=batches[batch]), bandwidth)


def _time(machine: Machine, case: Batch, bandwidth: float) -> str:
    problem = case.problem()
    call, buffers = problem.stage(machine.device)
    state_bytes = 2 * len(case.new) * problem.inputs["state"][0].nbytes
    # The timing goes round copies of the pool, so that it does not find the state in L2.
    copies = min(MOST_POOLS, math.ceil(4 * machine.l2_bytes / state_bytes))
    pools = [buffers["state"], *(machine.device.put(problem.inputs["state"]) for _ in range(copies - 1))]
    calls = [type(call).from_buffer_copy(call) for _ in pools]
    for each, pool in zip(calls, pools, strict=True):
        each.state = pool.address
    microseconds = machine.microseconds(*(partial(machine.device.launch, each) for each in calls))
    problem.check_results(buffers["output"].read(), pools[-1].read(), sequences={0, len(case.new) - 1})

    if max(case.new) > 1:
        return f"{microseconds:.1f} us, {1000 * microseconds / sum(case.new):.0f} ns a token"
    share = state_bytes / microseconds / bandwidth
    verdict = against_target(share, BANDWIDTH_TARGET) if state_bytes >= LARGE_STATE else f"{share:.2f}"
    return f"{microseconds:.1f} us, {state_bytes / 1e6:.1f} MB of state, share of a copy's rate {verdict}"
