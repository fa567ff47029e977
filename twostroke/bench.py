"""Times a user's bundle beside transformers, and beside the most that the memory allows."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from twostroke.bundle import names
from twostroke.bundle.manifest import DecoderManifest
from twostroke.errors import RequestError, TwostrokeError, needs_extra
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import Device, Gpu
from twostroke.runtime.cores import usable_cores
from twostroke.runtime.model import Model

Generate = Callable[[Any, int], object]  # from [batch, length] ids and a count of new tokens
_ROUNDS = 3
_PROBE_BYTES = 2**29
_PLAIN = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}


class Times(msgspec.Struct):
    prefill_ms: float
    decode_ms: float  # a step


class Timings(msgspec.Struct):
    twostroke: Times
    transformers: Times | None
    not_run: str | None  # why transformers was not
    bandwidth_gb_s: float
    bandwidth_share: float  # the weights file's bytes, over what the memory can read in a decode step

    def __str__(self) -> str:
        ours = self.twostroke
        theirs = self.transformers
        lines = [
            f"{'':14}{'prefill ms':>12}{'decode ms':>12}",
            f"{'twostroke':14}{ours.prefill_ms:12.1f}{ours.decode_ms:12.2f}",
        ]
        if theirs:
            lines.append(f"{'transformers':14}{theirs.prefill_ms:12.1f}{theirs.decode_ms:12.2f}")
            prefill = theirs.prefill_ms / ours.prefill_ms
            decode = theirs.decode_ms / ours.decode_ms
            lines.append(f"{'speed-up':14}{prefill:11.2f}×{decode:11.2f}×")
        else:
            lines.append(f"transformers was not run: {self.not_run}")
        share = f"{self.bandwidth_share:.0%} of the {self.bandwidth_gb_s:.0f} GB/s"
        return "\n".join([*lines, f"Decoding reads the weights at {share} measured here."])


def benchmark(
    model: Model, against: str | None, batch: int, length: int, new_tokens: int, threads: int | None
) -> Timings:
    if length < 1 or new_tokens < 2:
        raise RequestError("timing needs a prompt of at least 1 token, and at least 2 new tokens.")
    manifest = model.bundle.manifest_as(DecoderManifest)
    threads = threads or usable_cores()

    def generate(ids: Any, count: int) -> object:
        return model.generate(ids, max_new_tokens=count, min_new_tokens=count, **_PLAIN)

    ids = np.random.default_rng(0).integers(manifest.vocab_size, size=(batch, length))
    generate(ids, new_tokens)  # warms it up, and fails now if the sizes do not fit
    engines: list[Generate] = [generate]
    not_run = None
    try:
        peer = _transformers(model, against or manifest.hub_id, threads)
        peer(ids, 2)
        engines.append(peer)
    except TwostrokeError as error:
        if against:
            raise
        not_run = str(error)

    ours, *theirs = _median_times(engines, ids, new_tokens)
    bandwidth = gpu_bandwidth(model.gpu) if model.gpu else host_bandwidth(threads)
    bytes_a_second = manifest.files[names.WEIGHTS] / (ours.decode_ms / 1e3)
    return Timings(ours, theirs[0] if theirs else None, not_run, bandwidth / 1e9, bytes_a_second / bandwidth)


def _median_times(engines: list[Generate], ids: Any, new_tokens: int) -> list[Times]:
    """The engines take turns. Prefill is a call for one token, and decode is what the other tokens add."""
    progress = Progress()
    rounds = []
    for index in range(_ROUNDS):
        progress(f"round {index + 1} of {_ROUNDS}")
        rounds.append([(_seconds(generate, ids, 1), _seconds(generate, ids, new_tokens)) for generate in engines])
    milliseconds = 1e3 * np.median(rounds, axis=0)
    return [Times(first, (whole - first) / (new_tokens - 1)) for first, whole in milliseconds.tolist()]


def host_bandwidth(threads: int) -> float:
    """Bytes a second, at best, that this many threads read from memory. Each reads two streams, as the kernels do."""
    left = np.array_split(np.ones(_PROBE_BYTES // 8, np.float32), threads)
    right = np.array_split(np.ones(_PROBE_BYTES // 8, np.float32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return _PROBE_BYTES / min(_seconds(lambda: list(pool.map(np.dot, left, right))) for _ in range(5))


def gpu_bandwidth(gpu: Gpu) -> float:
    """Bytes a second, read and written together, in a copy."""
    device = Device(gpu)
    try:
        with device.active():
            first = device.allocate(_PROBE_BYTES)
            second = device.allocate(_PROBE_BYTES)

            def copy() -> None:
                device.copy(first, second, _PROBE_BYTES)
                device.synchronize()

            return 2 * _PROBE_BYTES / min(_seconds(copy) for _ in range(5))
    finally:
        device.close()


def _transformers(model: Model, source: str | None, threads: int) -> Generate:
    if source is None:
        raise TwostrokeError("the bundle was not exported from the hub. Name its model with --against.")
    with needs_extra("export"):
        import torch

        from twostroke.exporter.quiet import quiet
        from twostroke.exporter.source import load_model
    if model.gpu and not torch.cuda.is_available():
        raise TwostrokeError("this torch has no GPU.")
    torch.set_num_threads(threads)
    with quiet():
        loaded: Any = load_model(source, model.bundle.manifest.dtype if model.gpu else "fp32")
        with suppress(ValueError):  # its fastest, where the model has it
            loaded.set_attn_implementation("sdpa")
    if not loaded.can_generate() or loaded.config.model_type == "fairseq":
        raise TwostrokeError("it cannot generate with this model.")
    loaded.to(f"cuda:{model.gpu.index}" if model.gpu else "cpu")

    def generate(ids: Any, count: int) -> object:
        given = torch.tensor(ids, device=loaded.device)
        with quiet():
            options = {"attention_mask": torch.ones_like(given), "max_new_tokens": count, "min_new_tokens": count}
            return loaded.generate(given, **options, **_PLAIN).tolist()

    return generate


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start
