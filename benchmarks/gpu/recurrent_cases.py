"""Calls of the causal convolution and the gated delta rule, with NaN in every slot that holds no sequence's state, and
float64 references for them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np

from benchmarks.gpu.attention_cases import ROUNDOFF, narrow, widen
from benchmarks.gpu.devices import require
from twostroke.plugins.binding import DTYPES, CausalConv, GatedDelta

STEP_ERROR = 2.0**-21  # of a few roundings in fp32, relative to the size of the terms
SMALLEST_STEP = 2.0**-24  # fp16's


@dataclass(frozen=True)
class Batch:
    new: tuple[int, ...]  # each sequence's tokens
    dtype: str = "fp16"
    fresh: tuple[int, ...] = ()  # the sequences with nothing cached
    forked: bool = False  # whether all read one slot
    fillers: int = 0  # how many of the last sequences are a CUDA graph's filler rows, in slot 0
    # The pool seems to start this many slots before its memory, to reach far offsets without allocating that much.
    skipped_slots: int = 0

    def __str__(self):
        changed = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        text = ",".join(f"{name}={getattr(self, name)}" for name in changed).replace(" ", "")
        is_even = len(self.new) > 4 and len(set(self.new)) == 1
        return f"new={len(self.new)}x{self.new[0]}{text.partition(')')[2]}" if is_even else text


@dataclass(frozen=True)
class ConvCase(Batch):
    channels: int = 20
    width: int = 4
    dilation: int = 1
    silu: int = 1

    def problem(self):
        return ConvProblem(self)


@dataclass(frozen=True)
class DeltaCase(Batch):
    key_heads: int = 1
    heads: int = 2
    key_size: int = 16
    value_size: int = 5
    by_channel: bool = False  # whether each key channel has its own decay
    normalize: int = 1
    delta: int = 1

    def problem(self):
        return DeltaProblem(self)


class Problem(ABC):
    """`inputs` and `attributes` are the node's, in its order. `output` is what its buffer holds before the call."""

    name: str  # of the node
    definition: str  # its file
    state_dtype: str

    def __init__(self, case):
        self.case = case
        self._random = np.random.default_rng(0)
        self.inputs = {}
        self.attributes = {}

    def _normal(self, *shape, spread=1, dtype=None):
        return narrow(spread * self._random.standard_normal(shape, np.float32), dtype or self.case.dtype)

    def _add_pool(self, *shape):
        case = self.case
        sequences = len(case.new)
        cached = self._random.integers(1, 100, sequences)
        cached[list(case.fresh)] = 0
        slots = 1 + self._random.permutation(2 * sequences + 1)  # one is left over
        read = slots[:sequences]
        write = slots[sequences:-1]
        if case.forked:
            read[:] = read[0]
        for table in cached, read, write:
            table[sequences - case.fillers :] = 0
        state = narrow(np.full((len(slots) + 1, *shape), np.nan, np.float32), self.state_dtype)
        for slot in read[cached > 0]:
            state[slot] = self._normal(*shape, dtype=self.state_dtype)
        self.inputs["state"] = state
        self.inputs["query_offsets"] = np.cumsum([0, *case.new], dtype=np.int32)
        self.inputs["cached_lengths"] = np.int32(cached)
        self.inputs["read_slots"] = np.int32(read)
        self.inputs["write_slots"] = np.int32(write)

    @abstractmethod
    def _call(self, **shared): ...

    @abstractmethod
    def _sequence(self, tokens, state):
        """The output and the final state, each followed by how far arithmetic in fp32 can move it."""

    def stage(self, device):
        """The call, and the buffers that it points to."""
        case = self.case
        arrays = self.inputs | {"output": self.output}
        for name in "read_slots", "write_slots":
            arrays[name] = arrays[name] + case.skipped_slots
        buffers = {name: device.put(each) for name, each in arrays.items()}
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        addresses["state"] -= case.skipped_slots * arrays["state"][0].nbytes
        sizes = {"dtype": DTYPES[case.dtype], "tokens": sum(case.new), "sequences": len(case.new)}
        return self._call(**addresses, **sizes, **self.attributes), buffers

    def run(self, device):
        call, buffers = self.stage(device)
        device.launch(call)
        return buffers["output"].read(), buffers["state"].read()

    def check_results(self, output, present, sequences=None):
        """Of those sequences, or all."""
        case = self.case
        past = self.inputs["state"]
        written = self.inputs["write_slots"]
        others = np.setdiff1d(np.arange(len(past)), written)
        require(present[others].tobytes() == past[others].tobytes(), f"{case}: a slot that none writes has changed")
        for index in sequences or range(len(case.new)):
            tokens = slice(*self.inputs["query_offsets"][index : index + 2])
            first = widen(past[self.inputs["read_slots"][index]])
            if not self.inputs["cached_lengths"][index]:
                first = np.zeros_like(first)
            expected, error, final, final_error = self._sequence(tokens, first)
            error += ROUNDOFF[case.dtype] * (abs(expected) + error) + SMALLEST_STEP
            worst = (abs(widen(output[tokens]) - expected) / error).max()
            require(worst <= 1, f"{case}: sequence {index}'s output errs by {worst:.3g} times what rounding explains")
            is_close = abs(widen(present[written[index]]) - final) <= final_error
            is_filler = written[index] == 0  # they write over each other
            require(is_filler or is_close.all(), f"{case}: sequence {index}'s final state is wrong")

    def check(self, device):
        self.check_results(*self.run(device))


class ConvProblem(Problem):
    name = "TwostrokeCausalConv"
    definition = "causal_conv"

    def __init__(self, case):
        super().__init__(case)
        self.state_dtype = case.dtype
        self.inputs["input"] = self._normal(sum(case.new), case.channels)
        self.inputs["weight"] = self._normal(case.channels, case.width)
        self.inputs["bias"] = self._normal(case.channels)
        self._add_pool(case.channels, (case.width - 1) * case.dilation)
        self.attributes = {"silu": case.silu, "dilation": case.dilation}
        self.output = narrow(np.full(self.inputs["input"].shape, np.inf), case.dtype)

    def _call(self, **shared):
        return CausalConv(**shared, channels=self.case.channels, width=self.case.width)

    def _sequence(self, tokens, state):
        case = self.case
        new = widen(self.inputs["input"][tokens])
        rows = np.concatenate([state.T, new])
        terms = [np.broadcast_to(widen(self.inputs["bias"]), new.shape)]
        for tap, weight in enumerate(widen(self.inputs["weight"]).T):
            terms.append(weight * rows[tap * case.dilation :][: len(new)])
        output = sum(terms)
        error = STEP_ERROR * sum(map(abs, terms))
        if case.silu:  # it is no steeper than 1.1
            error = 1.1 * error + STEP_ERROR * abs(output)
            output = output / (1 + np.exp(-output))
        return output, error, rows[len(new) :].T, 0


class DeltaProblem(Problem):
    name = "TwostrokeGatedDelta"
    definition = "gated_delta"
    state_dtype = "fp32"

    def __init__(self, case):
        super().__init__(case)
        tokens = sum(case.new)
        # The delta rule is stable only for short keys. Those that are normalized may be as short as its epsilon.
        lengths = 10 ** self._random.uniform(-3, 1, (tokens, case.key_heads, 1)) if case.normalize else 0.7
        for name in "query", "key":
            self.inputs[name] = self._normal(tokens, case.key_heads, case.key_size, spread=lengths / case.key_size**0.5)
        self.inputs["value"] = self._normal(tokens, case.heads, case.value_size)
        decay_shape = (tokens, case.heads, case.key_size if case.by_channel else 1)
        self.inputs["decay"] = -np.float32(10 ** self._random.uniform(-3, 0, decay_shape))
        self.inputs["beta"] = np.float32(self._random.uniform(0, 2, (tokens, case.heads)))
        self._add_pool(case.heads, case.value_size, case.key_size)
        self.attributes = {"scale": 0.375, "normalize": case.normalize, "delta": case.delta}
        self.output = narrow(np.full(self.inputs["value"].shape, np.inf), case.dtype)

    def _call(self, **shared):
        sizes = {name: getattr(self.case, name) for name in ("key_heads", "heads", "key_size", "value_size")}
        return GatedDelta(**shared, **sizes, decay_size=self.inputs["decay"].shape[2])

    def _by_head(self, name, tokens):
        """[tokens, heads, 1, key_size]"""
        vectors = widen(self.inputs[name][tokens])
        if self.case.normalize:
            vectors = vectors / np.sqrt((vectors**2).sum(-1, keepdims=True) + 1e-6)
        return vectors.repeat(self.case.heads // self.case.key_heads, axis=1)[:, :, None]

    def _sequence(self, tokens, state):
        length = partial(np.linalg.norm, axis=-1, keepdims=True)
        queries = self.attributes["scale"] * self._by_head("query", tokens)
        keys = self._by_head("key", tokens)
        values = widen(self.inputs["value"][tokens])[..., None]
        gates = np.exp(widen(self.inputs["decay"][tokens]))[:, :, None]
        rates = widen(self.inputs["beta"][tokens])[..., None, None]
        drift = 0  # the length of the error in each row of the state
        outputs = []
        errors = []
        for query, key, value, gate, rate in zip(queries, keys, values, gates, rates, strict=True):
            state = state * gate
            size = length(state)
            update = rate * (value - self.case.delta * (state @ key.mT))
            state += update * key
            outputs.append(state @ query.mT)

            # The most that this step can stretch an earlier error by, and the size of the terms that it rounds.
            pull = self.case.delta * rate * length(key) ** 2
            stretch = gate.max(-1, keepdims=True) * np.maximum(1, pull - 1)
            terms = size * (1 + pull) + rate * abs(value) * length(key)
            drift = stretch * drift + STEP_ERROR * terms
            errors.append(length(query) * (drift + STEP_ERROR * terms))
        return np.array(outputs)[..., 0], np.array(errors)[..., 0], state, drift


def _check(case, device):
    case.problem().check(device)


def named(cases):
    kinds = {ConvCase: "convolution", DeltaCase: "delta rule"}
    return {f"{kinds[type(case)]} {case}": partial(_check, case) for case in cases}


MAMBA_2 = {"normalize": 0, "delta": 0}
MAMBA_1 = {**MAMBA_2, "value_size": 1, "by_channel": True}


def _for_dtype(dtype):
    yield ConvCase((1, 1, 1, 1), dtype, fresh=(1,), fillers=2, channels=130)
    yield ConvCase((9, 1, 2, 17, 8, 1), dtype, fresh=(2, 3), channels=7)
    yield ConvCase((3, 27), dtype, forked=True, width=3, dilation=5, silu=0)
    # Each layout of a row's state over lanes, the last for sizes that are no multiple of 4.
    for key_size in 12, 40, 128, 132, 7:
        yield DeltaCase((1, 1), dtype, fresh=(1,), key_size=key_size, value_size=3)
        yield DeltaCase((3, 1), dtype, fresh=(1,), key_size=key_size, value_size=3, by_channel=True)


CASES = [case for dtype in DTYPES for case in _for_dtype(dtype)]
CASES += [
    ConvCase((2, 1), width=1),
    ConvCase((1,), width=2),
    DeltaCase((1, 1, 1, 1), "fp32", forked=True, fillers=2, key_heads=2, heads=6, value_size=11, by_channel=True),
    DeltaCase((1,), "fp32", key_heads=2, heads=4, key_size=256, value_size=9, **MAMBA_2),
    DeltaCase((1, 1), "fp32", heads=70, **MAMBA_1),
    # Several turns of both buffers of tokens, the last of them short.
    DeltaCase((51, 1, 16), "fp32", fresh=(2,), key_heads=2, heads=4, value_size=17),
    DeltaCase((18, 2), "fp32", forked=True, key_size=64, **MAMBA_2),
    DeltaCase((20,), "fp32", heads=40, **MAMBA_1),
    DeltaCase((18,), "fp32", heads=3, key_size=128, value_size=7, normalize=0),
    DeltaCase((4,), "fp32", heads=17, key_size=256, value_size=1, by_channel=True),  # room for one token at a time
    # Offsets past 2^32 elements.
    ConvCase((2, 1), skipped_slots=2**27),
    *(DeltaCase(new, skipped_slots=2**25) for new in [(1,), (2,)]),
]

# One layer of each.
SHAPES = {
    "Qwen3.5 convolution": ConvCase((1,), "bf16", channels=8192),
    "Qwen3.5, 16 heads": DeltaCase((1,), "bf16", key_heads=16, heads=16, key_size=128, value_size=128),
    "Qwen3.5, 48 heads": DeltaCase((1,), "bf16", key_heads=16, heads=48, key_size=128, value_size=128),
    "Mamba-2, 8 groups": DeltaCase((1,), "bf16", key_heads=8, heads=128, key_size=128, value_size=64, **MAMBA_2),
    "Mamba-2, 1 group": DeltaCase((1,), "fp16", heads=64, key_size=256, value_size=64, **MAMBA_2),
    "Mamba-1": DeltaCase((1,), "fp16", heads=5120, **MAMBA_1),
    "Kimi KDA": DeltaCase((1,), "bf16", key_heads=32, heads=32, key_size=128, value_size=128, by_channel=True),
}
# Full chips, which take too long to emulate.
GPU_CASES = [replace(shape, new=new, fresh=(1,)) for shape in SHAPES.values() for new in [(1, 1, 1), (50, 3, 1)]]
