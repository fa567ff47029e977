"""Faults to plant in the kernels, one on each of their paths."""

import shutil

from twostroke.cpu_kernels import build

_PLACE = "place<Product>(operands, {}, &scratch[0], &tiles[0], i)"
_PAST = "pool_ + read_[sequence] * entry_size_"
UNSCALED_MERGE = ("softmax.h", "later[WEIGHT] * added", "later[WEIGHT]", "attention")
FAULTS = [  # a file, one of its expressions, a wrong one to stand there, and part of the name of the test that fails
    ("products.h", "8 * levels[lane]", "7 * levels[lane]", "int4"),
    ("products.h", "weights ^ INT8_MIN", "(weights | 1) ^ INT8_MIN", "int8"),
    ("twelve_bits.h", "Floats(words & ~0xFFFF)", "Floats(words)", "bf16"),
    ("twelve_bits.h", "exception->place - part * sizeof(Bytes)", "exception->place", "bf16"),
    ("row_reader.h", "row % 2 * plane_ + row / 2", "row / 2 * plane_ + row % 2", "bf16"),
    ("row_reader.h", "load<Ints>(values)", "load<Ints>(from_)", "bf16"),
    ("linear.h", "tile * pieces", "0", "fp32"),
    ("linear.h", _PLACE.format("rows.first + i"), _PLACE.format("i"), "fp32"),
    ("norm.h", "total(squares) / width + epsilon", "total(squares) / width", "RMS norm"),
    ("functions.h", "0.044715f", "0.0445f", "Gelu tanh"),
    ("lookup.h", "id + weights.columns", "-id", "fp32"),
    ("threads.h", "(strip + 1) * length", "(strip + 1) * length - 1", "layer norm by itself"),
    ("norm.h", "row % heads * size_", "0", "for each head"),
    ("experts.h", "expert * weights.columns", "0", "experts"),
    ("routing.h", "is_taken[best] = true", "false", "router"),
    ("attention.h", "low * sine", "-low * sine", "RoPE"),
    ("attention.h", 'node.integer("causal")', "1", "encoder"),
    ("attention.h", "batch.sink(head)", "batch.sink(member)", "sinks"),
    ("attention_plan.h", "position + 1 - window", "position - window", "window"),
    ("attention_plan.h", "position + window", "position + window + 1", "two-sided window"),
    ("softmax.h", "sees_all && !softcap_", "sees_all", "softcap"),
    ("softmax.h", "sink * LOG2_E", "sink", "sinks"),
    ("softmax.h", "key += BLOCK", "key += 2 * BLOCK", "long spans"),
    UNSCALED_MERGE,
    ("kv_pages.h", "std::sqrt(total(squares)) / 1.4f", "0.0f", "16-bit cache"),
    ("kv_pages.h", "token % PER_WORD", "0", "16-bit cache"),
    ("slots.h", f"cached_lengths_[sequence] ? {_PAST} : nullptr", _PAST, "a convolution"),
    ("convolution.h", "tap * dilation_", "tap", "dilated"),
    ("delta_rule.h", "total(squares) + epsilon_", "total(squares)", "the delta rule"),
    ("delta_rule.h", "across[k][half]", "across[k][0]", "a gated state with a decay for each key"),
    ("chain.h", "best->is_free = false", "false", "chain"),
]


def plant_faults(folder):
    """Copies the kernels' source there, with every fault. $PLANTED_FAULT says which one acts, so one build serves."""
    shutil.copytree(build.HERE / "src", folder, dirs_exist_ok=True)
    for number, (name, right, wrong, _) in enumerate(FAULTS):
        text = (folder / name).read_text()
        assert text.count(right) == 1, f"{name} must have {right} once"
        (folder / name).write_text(text.replace(right, f"(PLANTED == {number} ? ({wrong}) : ({right}))"))
    (folder / "planted.cpp").write_text(
        '#include <cstdlib>\nconst int PLANTED = std::atoi(std::getenv("PLANTED_FAULT"));\n#include "library.cpp"\n'
    )
