"""Sections of `make gpu-check` that run its backend cases on the CPU, over the strict driver and the host kernels."""

import sys
from functools import partial
from unittest import mock

import torch
from cuda.bindings import driver as bindings

from benchmarks.gpu.backend import LLAMA_1B, Sizes, whole_backend
from benchmarks.gpu.machine import Machine
from benchmarks.gpu.step_time import Steps
from tests.gpu.driver import Driver
from tests.kernels.host import host_library
from twostroke.plugins.binding import Attention, Copy, FeedBack, Kernels, Sample
from twostroke.runtime.backends.tensorrt import library, pool
from twostroke.runtime.batch import Limits

SHRUNK = {"vocab_size": 300, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TINY = Sizes(
    config=LLAMA_1B.config | SHRUNK | HEADS | {"max_position_embeddings": 16_384},
    limits=Limits(max_batch=6, max_length=128, step_tokens=16),
    ragged=(1, 7, 37),
    new=14,
    timed=[Steps(batch=2, prompt=3, first=1, last=3)],
)


class OverDriver(Machine):
    """It takes over its process for good."""

    where = "cpu"

    def __init__(self, first_pages=9):
        super().__init__(600)
        self.driver = driver = Driver()
        self.alter = lambda call: call

        def launch(kernels, call, stream, launch=Kernels.launch):
            call = self.alter(type(call).from_buffer_copy(call))
            if call is not None:
                driver.submit(stream, partial(launch, kernels, call, 0))

        torch.set_num_threads(1)
        sys.modules["pycuda.driver"] = driver
        vars(bindings).update(driver.bindings())
        Kernels.launch = launch
        library.kernel_library = lambda *_, **__: host_library()
        pool._FIRST_PAGES = first_pages

    def on_stream(self, stream, work):
        self.driver.submit(stream, work)

    def bytes_at(self, address, size):
        return torch.from_numpy(self.driver.view(address, size))


def _setting(kind, **fields):
    def alter(call):
        for name, value in fields.items() if isinstance(call, kind) else ():
            setattr(call, name, value)
        return call

    return alter


def _skipping(kind):
    return lambda call: None if isinstance(call, kind) else call


def _faults(machine):
    """Each with the words of a case that must catch it."""
    altered = partial(mock.patch.object, machine, "alter")
    return [
        ("old keys are not read", "in chunks", altered(_setting(Attention, window=30))),
        ("pages are not copied", "forked", altered(_skipping(Copy))),
        ("tokens are not fed back", "greedy", altered(_skipping(FeedBack))),
        ("a wrong scale", "greedy", altered(_setting(Attention, scale=0.15))),
        ("no graph", "greedy", mock.patch.object(machine.driver, "can_capture", False)),
        ("a short vocabulary", "seeded tokens", altered(_setting(Sample, vocab=250))),
        ("growth loses the cache", "pool grows", mock.patch.object(machine.driver, "memcpy_dtod_async")),
    ]


def sound_and_faulty(_):
    machine = OverDriver()
    yield from whole_backend(machine, TINY, ["fp32"])
    for fault, words, patch in _faults(machine):
        for name, check in whole_backend(machine, TINY, ["fp32"]):
            if words in name and "penalties" not in name:
                with patch:
                    yield f"planted, {fault}", check


def in_16_bits(_):
    return whole_backend(OverDriver(), TINY, ["fp16", "bf16"])


def at_real_lengths(_):
    """The real cases' prompts, chunks and pool, through one narrow layer."""
    config = LLAMA_1B.config | SHRUNK | HEADS | {"num_hidden_layers": 1}
    sizes = LLAMA_1B._replace(config=config, timed=[Steps(batch=32, prompt=2, first=1, last=2)])
    return whole_backend(OverDriver(first_pages=pool._FIRST_PAGES), sizes, ["fp32"])
