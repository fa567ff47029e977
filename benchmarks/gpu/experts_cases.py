"""Calls of a bank of experts, with NaN in every expert that no token chose, and a float64 reference for them."""

from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from benchmarks.gpu.attention_cases import ROUNDOFF, narrow, widen
from benchmarks.gpu.devices import poison, require
from twostroke.plugins.binding import ACTIVATIONS, DTYPES, Experts

# Of a sum in fp32, relative to the sum of its terms' sizes. The tensor cores truncate at each step, which adds up to
# about 2^-23 * sqrt(terms) / 10, and a real expert has 14,336 terms.
SUM_ERROR = 2.0**-19
# Of the activation, relatively: its exponent reaches about 30 here, and is rounded to fp32 a few times.
ACTIVATION_ERROR = 1e-5
WEIGHTS = ("gate_up", "down", "gate_up_scales", "down_scales", "gate_up_bias", "down_bias")


@dataclass(frozen=True)
class Case:
    tokens: int
    dtype: str = "fp16"
    bits: int = 0
    block: int = 32
    choices: int = 2
    experts: int = 5
    width: int = 64
    inner: int = 32
    biased: bool = False
    activation: str = "swish"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0
    counts: tuple[int, ...] = ()  # how many rows choose each expert. By default the tokens choose at random.
    # The bank seems to start this many experts before its memory, to reach far offsets without allocating that much.
    skipped_experts: int = 0

    def __str__(self):
        changed = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        return ",".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "")


def rounded(values, dtype):
    """To the nearest of that type, with ties to even."""
    if dtype == "bf16":
        fraction, exponent = np.frexp(values)
        return np.ldexp(np.round(fraction * 256), exponent - 8)
    return widen(narrow(values, dtype))


def unpack_levels(words, bits):
    starts = [0, 16, 8, 24] if bits == 8 else [0, 16, 4, 20, 8, 24, 12, 28]
    unsigned = (words[..., None] >> np.int32(starts)) & (2**bits - 1)
    levels = np.where(unsigned < 2 ** (bits - 1), unsigned, unsigned - 2**bits)
    return levels.reshape(*words.shape[:-1], -1)


class Problem:
    """A case's arrays, named as in the call."""

    def __init__(self, case):
        self.case = case
        self._random = np.random.default_rng(0)
        self.hidden = self._normal(1, case.tokens, case.width)
        if case.counts:
            rows = self._random.permutation(np.repeat(np.arange(case.experts), case.counts))
            self.chosen = rows.reshape(case.tokens, case.choices).astype(np.int32)
        else:
            ranks = self._random.random((case.tokens, case.experts)).argsort(1)
            self.chosen = ranks[:, : case.choices].astype(np.int32)
        self.output = narrow(np.full((case.tokens, case.choices, case.width), np.inf), case.dtype)
        # Gates of about 2 reach both ends of the activation, and the limits.
        outputs = case.inner if case.activation == "relu2" else 2 * case.inner
        self._add_matrix("gate_up", outputs, case.width, spread=2 * case.width**-0.5)
        self._add_matrix("down", case.width, case.inner, spread=case.inner**-0.5)

    def _normal(self, spread, *shape):
        return narrow(spread * self._random.standard_normal(shape, np.float32), self.case.dtype)

    def _add_matrix(self, name, outputs, inputs, spread):
        case = self.case
        floats = {}
        if case.bits:
            shape = (case.experts, outputs, inputs * case.bits // 32)
            setattr(self, name, self._random.integers(2**32, size=shape, dtype=np.uint32).view(np.int32))
            step = spread / (0.29 * 2**case.bits)  # over the spread of evenly drawn levels
            floats[f"{name}_scales"] = self._normal(step, case.experts, outputs, inputs // case.block)
        else:
            floats[name] = self._normal(spread, case.experts, outputs, inputs)
        if case.biased:
            floats[f"{name}_bias"] = self._normal(1, case.experts, outputs)
        unchosen = np.setdiff1d(np.arange(case.experts), self.chosen)
        for field, array in floats.items():
            array[unchosen] = narrow(np.float32([np.nan]), case.dtype)
            setattr(self, field, array)

    def stage(self, device):
        """The call, and the buffers that it points to."""
        case = self.case
        arrays = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        arrays["chosen"] = self.chosen + case.skipped_experts
        workspace = device.kernels.experts_workspace(case.tokens, case.choices, case.inner, DTYPES[case.dtype])
        arrays["workspace"] = poison(workspace)
        buffers = {name: device.put(each) for name, each in arrays.items()}
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        for name in addresses.keys() & WEIGHTS:
            addresses[name] -= case.skipped_experts * arrays[name][0].nbytes
        call = Experts(
            **addresses,
            **{name: getattr(case, name) for name in ("tokens", "choices", "width", "inner", "bits", "block")},
            **{name: getattr(case, name) for name in ("alpha", "beta", "limit")},
            experts=case.experts + case.skipped_experts,
            dtype=DTYPES[case.dtype],
            activation=ACTIVATIONS[case.activation],
        )
        return call, buffers

    def run(self, device):
        call, buffers = self.stage(device)
        device.launch(call)
        return buffers["output"].read()

    def _weights(self, name, expert):
        stored = getattr(self, name)[expert]
        if not self.case.bits:
            return widen(stored)
        scales = widen(getattr(self, f"{name}_scales")[expert]).repeat(self.case.block, axis=1)
        return rounded(unpack_levels(stored, self.case.bits) * scales, self.case.dtype)

    def _product(self, name, expert, given, given_error):
        """The sums, and how far each may be off."""
        weights = self._weights(name, expert).T
        bias = widen(getattr(self, f"{name}_bias")[expert]) if self.case.biased else 0
        return given @ weights + bias, (given_error + SUM_ERROR * abs(given)) @ abs(weights) + SUM_ERROR * abs(bias)

    def _gated(self, gate, up):
        case = self.case
        limit = case.limit or np.inf
        gate = np.minimum(gate, limit)
        if case.activation == "swish":
            activated = gate * (1 + np.tanh(case.alpha * gate / 2)) / 2
        else:
            activated = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
        return activated * (np.clip(up, -limit, limit) + case.beta)

    def _activated(self, sums, error):
        """The second product's inputs, and how far the sums' errors can move each."""
        if self.case.activation == "relu2":
            return np.maximum(sums, 0) ** 2, error * (2 * abs(sums) + error)
        gate, up = np.split(sums, 2, axis=1)
        gate_error, up_error = np.split(error, 2, axis=1)
        # Neither activation is steeper than 1.2, or larger than its argument.
        error = 1.2 * gate_error * (abs(up) + abs(self.case.beta)) + up_error * abs(gate)
        return self._gated(gate, up), error

    def _expert(self, expert, given):
        dtype = self.case.dtype
        gated, error = self._activated(*self._product("gate_up", expert, given, 0))
        error += ACTIVATION_ERROR * abs(gated)
        # The activations are rounded for the second product. Only one that is close to a tie may go either way.
        nearest = rounded(gated, dtype)
        error = np.maximum(rounded(gated + error, dtype) - nearest, nearest - rounded(gated - error, dtype))
        output, error = self._product("down", expert, nearest, error)
        return output, error + ROUNDOFF[dtype] * (abs(output) + error) + 2.0**-24  # fp16's smallest step

    def reference(self):
        """The output, and how far rounding alone can move each element of it."""
        output = np.full(self.output.shape, np.nan)
        bound = output.copy()
        for expert in np.intersect1d(self.chosen, np.arange(self.case.experts)):
            rows = np.nonzero(self.chosen == expert)
            output[rows], bound[rows] = self._expert(expert, widen(self.hidden[rows[0]]))
        return output, bound

    def check_output(self, output, rows=slice(None)):
        expected, bound = self.reference()
        worst = (abs(widen(output) - expected) / bound)[rows].max()
        require(worst <= 1, f"{self.case}: the output's error is {worst:.3g} times what rounding explains")

    def check(self, device):
        self.check_output(self.run(device))


def _check(case, device):
    Problem(case).check(device)


def named(cases):
    return {f"experts {case}": partial(_check, case) for case in cases}


def check_bad_choices(device):
    """They give NaN, and harm no other row."""
    for tokens in 3, 20:
        problem = Problem(Case(tokens))
        problem.chosen[:3, 1] = [-1, problem.case.experts, 2**31 - 1]
        is_bad = (problem.chosen < 0) | (problem.chosen >= problem.case.experts)
        output = problem.run(device)
        problem.check_output(output, ~is_bad)
        require(np.isnan(output[is_bad]).all(), "a choice that names no expert did not give NaN")


def with_counts(*counts, **options):
    return Case(sum(counts), choices=1, experts=len(counts), counts=counts, **options)


CLAMPED = {"biased": True, "alpha": 1.702, "beta": 1.0, "limit": 2.5}


def _for_dtype(dtype):
    for bits in 0, 8, 4:
        # Several turns of every loop over the inputs, the last of them short.
        yield Case(2, dtype, bits, experts=3, width=1184)
        yield Case(9, dtype, bits, choices=1, experts=2, width=288, inner=160)
        yield with_counts(17, 0, 33, dtype=dtype, bits=bits, block=64, width=128, inner=64, **CLAMPED)
        yield Case(3, dtype, bits, experts=3, inner=96, activation="relu2", biased=bits == 8)
    yield Case(10, dtype, width=40, inner=136, experts=3, activation="relu2", biased=True)
    yield Case(9, dtype, 4, experts=2, activation="relu2")
    yield Case(1, dtype, width=8, inner=8)
    yield Case(8, dtype, width=40, inner=24, **CLAMPED)
    yield Case(11, dtype, width=136, inner=72, experts=3, activation="gelu_tanh")
    yield with_counts(1, 0, 8, 9, 16, 32, 64, 65, 130, dtype=dtype, width=16, inner=8)
    yield Case(8, dtype, choices=3, experts=2, counts=(17, 7), width=16, inner=8)  # a token chooses one expert again


CASES = [case for dtype in DTYPES for case in _for_dtype(dtype)]
CASES += [
    Case(70, choices=8, experts=600, counts=(0,) * 595 + (112,) * 5, width=8, inner=8)
]  # more than a block's threads
# Offsets past 2^32 bytes.
LONG_CASES = [Case(tokens, choices=1, experts=1, width=1024, inner=512, skipped_experts=4095) for tokens in (1, 9)]

# One layer's experts.
SHAPES = {
    "Qwen3-30B-A3B": Case(1, "bf16", block=64, choices=8, experts=128, width=2048, inner=768),
    "Mixtral-8x7B": Case(1, "bf16", block=64, choices=2, experts=8, width=4096, inner=14336),
}
# Full chips and long pipelines, which take too long to emulate.
GPU_CASES = [
    replace(SHAPES["Qwen3-30B-A3B"], tokens=tokens, dtype=dtype, bits=bits, choices=3, experts=6)
    for dtype, bits in [("bf16", 0), ("fp16", 8), ("bf16", 4)]
    for tokens in (4, 300)
]
GPU_CASES += [Case(tokens, "bf16", 4, 64, experts=3, width=2688, inner=1856, activation="relu2") for tokens in (4, 70)]
GPU_CASES += [
    Case(tokens, "bf16", 4, 64, experts=2, width=2880, inner=2880, **CLAMPED) for tokens in (4, 20)
]  # gpt-oss


def stage_for_timing(device, case, routings=16):
    """Checked calls at a real size, the buffers that they point to, and the mean bytes of weights that one must read.

    Each call chooses its own experts, so that timing them in turn finds few weights in L2. Making a whole bank up on
    the host would take minutes, so every expert is a copy of one, made on the device.
    """
    import torch

    problem = Problem(replace(case, experts=1, counts=(case.tokens * case.choices,)))
    template, buffers = problem.stage(device)
    template.experts = case.experts
    expert_bytes = 0
    for name in buffers.keys() & WEIGHTS:
        one = torch.from_numpy(getattr(problem, name).reshape(-1).view(np.uint8))
        buffers[name] = one.to(device.name).repeat(case.experts)
        setattr(template, name, buffers[name].data_ptr())
        expert_bytes += len(one)

    ranks = np.random.default_rng(0).random((routings, case.tokens, case.experts)).argsort(2)
    choices = ranks[..., : case.choices].astype(np.int32)
    buffers["routings"] = [device.put(chosen) for chosen in choices]
    calls = [Experts.from_buffer_copy(template) for _ in choices]
    for call, buffer in zip(calls, buffers["routings"], strict=True):
        call.chosen = buffer.address

    device.launch(calls[0])
    problem.chosen[2:] = -1  # the reference is slow, so it takes the first two tokens only
    problem.check_output(buffers["output"].read(), slice(2))
    return calls, buffers, expert_bytes * np.mean([len(np.unique(chosen)) for chosen in choices])
