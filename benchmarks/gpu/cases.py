"""Every kernel check, as functions of a device. `python -m benchmarks.gpu.cases LIBRARY cuda|host [TEXT]` runs the
short ones whose names hold TEXT, in a process of their own, for a sanitizer to watch."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.gpu import attention_cases, experts_cases, recurrent_cases, sampling_cases
from benchmarks.gpu.devices import Host, Torch, require
from twostroke.plugins.binding import Copy


def check_copies(device, skipped_pages=0):
    random = np.random.default_rng(0)
    caches = [random.integers(256, size=(7, 16, size), dtype=np.uint8) for size in (16, 160, 2048)]
    copies = np.int32([[0, 6, 16], [0, 2, 1], [4, 1, 7], [4, 3, 0]])
    buffers = [device.put(cache) for cache in caches]
    sizes = np.int32([each.shape[2] for each in caches])
    addresses = np.uint64([each.address for each in buffers]) - sizes.astype(np.uint64) * 16 * skipped_pages
    tables = [device.put(each) for each in (addresses, sizes, copies + np.int32([skipped_pages, skipped_pages, 0]))]
    device.launch(Copy(*(each.address for each in tables), len(caches), len(copies), 16))
    for cache, buffer in zip(caches, buffers, strict=True):
        for source, destination, tokens in copies:
            cache[destination, :tokens] = cache[source, :tokens]
        require(np.array_equal(buffer.read(), cache), "the copied pages are wrong")


def _attend(case, device):
    attention_cases.Problem(case).check(device)


def named(attention, sampling):
    checks = {f"attention {case}": partial(_attend, case) for case in attention}
    return checks | {f"sampling {case}": case.check for case in sampling}


SHORT = named(attention_cases.CASES, sampling_cases.CASES)
SHORT["logit bias"] = sampling_cases.check_bias
SHORT |= {"sampling greedily": sampling_cases.check_greedy, "page copies": check_copies}
SHORT |= {"page copies past 2^32 bytes": partial(check_copies, skipped_pages=2**22)}
LONG = named(attention_cases.LONG_CASES, sampling_cases.LONG_CASES)
GPU_ONLY = named(attention_cases.GPU_CASES, [])
SHORT |= experts_cases.named(experts_cases.CASES) | {"experts with bad choices": experts_cases.check_bad_choices}
LONG |= experts_cases.named(experts_cases.LONG_CASES)
GPU_ONLY |= experts_cases.named(experts_cases.GPU_CASES)
SHORT |= recurrent_cases.named(recurrent_cases.CASES)
GPU_ONLY |= recurrent_cases.named(recurrent_cases.GPU_CASES)


def main(library, where, *texts):
    device = {"host": Host, "cuda": Torch}[where](Path(library))
    checks = [check for name, check in SHORT.items() if not texts or any(text in name for text in texts)]
    require(checks, f"no check is named like {texts}")
    for check in checks:
        check(device)
    print(f"{len(checks)} checks passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
