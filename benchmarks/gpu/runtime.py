"""The parts of the runtime that only a GPU can run: pycuda's buffers and graphs, and TensorRT engines."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import twostroke
from benchmarks.gpu.devices import WrongResultError
from benchmarks.gpu.machine import NotRunError, table
from twostroke.errors import UnavailableError
from twostroke.plugins.binding import CHOICE, Kernels, Sample
from twostroke.runtime.backends.gpu import Device, find_gpu


def graph_replay(machine):
    """pycuda buffers and CUDA graph replay"""
    gpu, rows, vocab = _gpu(), 4, 50257
    kernels, device = Kernels(machine.library), Device(gpu)
    with device.active():
        logits, tokens = device.pinned((rows, vocab), np.float32), device.pinned(rows, np.int32)
        choices = device.pinned(rows * CHOICE.itemsize, np.uint8)
        choices.view(CHOICE)[:] = (0, 0, 0, 0.0, 1.0, 0.0, 1.0, -1, [-1] * 8)
        addresses = [device.allocate(each.nbytes) for each in (logits, choices, tokens)]
        workspace = device.allocate(kernels.sample_workspace(rows, vocab))

        def enqueue():
            device.upload(addresses[0], logits)
            device.upload(addresses[1], choices)
            kernels.launch(Sample(*addresses[:2], None, addresses[2], workspace, rows, vocab), device.stream)
            device.download(tokens, addresses[2])

        enqueue()
        replay = device.capture(enqueue)
        device.synchronize()
    if replay is enqueue:
        raise WrongResultError("the stream could not be captured")

    def step(seed):
        logits[:] = np.random.default_rng(seed).standard_normal(logits.shape, np.float32)
        with device.active():
            replay()
            device.synchronize()
        if (tokens != logits.argmax(axis=1)).any():
            raise WrongResultError(f"replay {seed} chose {tokens}, not {logits.argmax(axis=1)}")

    with ThreadPoolExecutor(1) as worker:
        for seed in range(10):
            step(2 * seed)
            worker.submit(step, 2 * seed + 1).result()
    device.close()
    return "20 replays of upload, sampling and download were right, from two threads, in a process with torch."


def engines(machine, config=None, batch=4, prompt=512, new=512):
    """TensorRT engines: GPT-2 in fp16, end to end"""
    _gpu()
    try:
        from transformers import GPT2Config, GPT2LMHeadModel

        from twostroke.export import export_model
        from twostroke.runtime.backends.tensorrt.library import load_tensorrt

        version = load_tensorrt().version
    except (ImportError, UnavailableError) as error:
        raise NotRunError(str(error)) from error
    torch = machine.torch
    model = GPT2LMHeadModel(config or GPT2Config()).eval()
    ids = torch.randint(model.config.vocab_size, (2, batch, prompt))
    options = {"max_new_tokens": new, "min_new_tokens": new}

    def timed(generate):
        generate(ids[0])
        start = time.perf_counter()
        generate(ids[1])
        return f"{1e3 * (time.perf_counter() - start) / new:.2f}"

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        bundle = export_model(model, Path(folder, "bundle"), "tensorrt", dtype="fp16")
        for attention in ("plugin", "native"):  # building includes parity against torch, and raises if that fails
            built = twostroke.build(bundle, Path(folder, attention), attention=attention, max_batch=batch)
            with twostroke.load(bundle, engines=built) as loaded:
                rows.append([f"twostroke, {attention}", timed(lambda x, loaded=loaded: loaded.generate(x, **options))])
    model.to("cuda" if torch.cuda.is_available() else "cpu", torch.float16)
    rows.append(["transformers", timed(lambda x: model.generate(x.to(model.device), **options).tolist())])
    heading = f"{version} passed parity. Random weights, batch {batch}, {prompt} + {new} tokens, prefill included."
    return f"{heading}\n\n{table(['Engine', 'ms a step'], rows)}"


def _gpu():
    try:
        return find_gpu()
    except UnavailableError as error:
        raise NotRunError(str(error)) from error
