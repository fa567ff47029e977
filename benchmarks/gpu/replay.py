"""pycuda's buffers and a CUDA graph by themselves, to tell their faults from the backend's."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np

from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Case, Machine
from benchmarks.gpu.sampling_cases import make_choices
from twostroke.plugins.binding import Kernels, Sample
from twostroke.runtime.backends.gpu import Device, Gpu


def graph_replay(machine: Machine) -> Iterator[Case]:
    name = "20 replays of upload, sampling and download, from two threads, in a process with torch"
    yield name, partial(_replay, machine.gpu, machine.device.kernels)


def _replay(gpu: Gpu, kernels: Kernels, rows: int = 4, vocab: int = 50_257) -> None:
    with closing(Device(gpu)) as device, ThreadPoolExecutor(1) as worker:
        with device.active():
            logits = device.pinned((rows, vocab), np.float32)
            tokens = device.pinned(rows, np.int32)
            greedy = make_choices(rows).view(np.uint8)
            choices = device.pinned(len(greedy), np.uint8)
            choices[:] = greedy
            addresses = [device.allocate(each.nbytes) for each in (logits, choices, tokens)]
            workspace = device.allocate(kernels.sample_workspace(rows, vocab))

            def enqueue() -> None:
                device.upload(addresses[0], logits)
                device.upload(addresses[1], choices)
                kernels.launch(Sample(*addresses[:2], None, addresses[2], workspace, rows, vocab), device.stream)
                device.download(tokens, addresses[2])

            enqueue()
            replay = device.capture(enqueue)
            device.synchronize()
        require(replay is not enqueue, "the stream could not be captured")

        def step(seed: int) -> None:
            logits[:] = np.random.default_rng(seed).standard_normal(logits.shape, np.float32)
            with device.active():
                replay()
                device.synchronize()
            best = logits.argmax(axis=1)
            require((tokens == best).all(), f"replay {seed} chose {tokens}, not {best}")

        for seed in range(10):
            step(2 * seed)
            worker.submit(step, 2 * seed + 1).result()
