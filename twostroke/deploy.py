"""From a bundle to something that runs. Whatever a GPU is to run is first checked against torch, once."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, cast

from twostroke.bundle import names
from twostroke.bundle.integrity import ReplacedError, pinned, verify
from twostroke.bundle.manifest import Bundle, DecoderManifest, EncoderManifest, ModuleManifest
from twostroke.errors import TwostrokeError
from twostroke.host_memory import trim_heap
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import Gpu
from twostroke.runtime.backends.tensorrt.spec import AttentionKind, Layout
from twostroke.runtime.batch import Limits
from twostroke.runtime.cores import MOST_THREADS, usable_cores
from twostroke.runtime.encoder import Encoder
from twostroke.runtime.model import Model
from twostroke.runtime.module import Module
from twostroke.runtime.placement import Placement, choose_device
from twostroke.runtime.prompts import describe_capacity, is_integer
from twostroke.user_cache import cached_file, file_digest, fingerprint
from twostroke.version import VERSION

if TYPE_CHECKING:
    from twostroke.cpu_kernels.shipping import ShippedKernels
    from twostroke.runtime.backends.tensorrt.store import Engines

PathLike = str | os.PathLike[str]

_TOKENS_A_CORE = 32  # that keep it busy with arithmetic. A longer step gains little, and makes other callers wait.

if TYPE_CHECKING:

    class Loaded(Model, Encoder, Module):  # type: ignore[misc]  # their private methods share names
        """Whichever of the three the bundle holds.

        Only its files say which. So to a type checker it has the methods of all three, and may be assigned to any:
        with a union, every call would need an isinstance first.
        """

else:
    Loaded = Model | Encoder | Module


def load(
    path: PathLike,
    backend: str | None = None,
    *,
    max_batch: int | None = None,
    max_length: int | None = None,
    threads: int | None = None,
    cache_bytes: int | None = None,
    device: str | int | None = None,
    engines: PathLike | None = None,
    prefix_reuse: bool = True,
) -> Loaded:
    """Opens a bundle, as a Model that generates, an Encoder or a Module.

    Args:
        backend: "onnxruntime" or "tensorrt". The default follows the bundle's target.
        max_batch: How many sequences run at one time: 8 by default, or 64 for an encoder. The others wait.
        max_length: The most tokens in a sequence, prompt included. The default is the model's own limit.
        threads: The default is the number of cores that this process may use.
        cache_bytes: A ceiling on the KV cache, which grows with use.
        device: "cuda:N", a number, or "cpu". The default follows the bundle's target.
        engines: A folder from `build`. It holds native code: name only a folder that you trust.
        prefix_reuse: Whether a prompt starts from what earlier ones left in the cache.
    """
    check_counts(max_batch=max_batch, max_length=max_length, threads=threads, cache_bytes=cache_bytes)
    while True:
        with suppress(ReplacedError), pinned(path) as bundle:
            verify(bundle)
            placement, limits = place(bundle, backend, device, engines, max_batch, max_length)
            if placement.gpu:
                check_once(placement, Progress())
            limits = Limits(limits.max_batch, limits.max_length, cache_bytes, prefix_reuse)
            if not placement.gpu:
                cores = threads or usable_cores()
                limits = replace(limits, shared_step_tokens=max(_TOKENS_A_CORE * cores, 2 * _TOKENS_A_CORE))
            load_draft = partial(
                load, backend=backend, max_batch=max_batch, threads=threads, device=device, prefix_reuse=prefix_reuse
            )
            return cast(Loaded, _opened(placement, limits, threads, load_draft))


def _opened(
    placement: Placement, limits: Limits, threads: int | None, load_draft: Callable[[str], object]
) -> Model | Encoder | Module:
    bundle = placement.bundle
    model: Model | Encoder | Module
    match bundle.manifest:
        case DecoderManifest():
            model = Model(bundle, placement.open(limits, threads), limits, load_draft, placement.gpu)
        case EncoderManifest():
            model = Encoder(bundle, placement.open_graph(threads), limits)
        case ModuleManifest():
            model = Module(bundle, placement.open_graph(threads))
    trim_heap()  # of what parsing the graph and the tokenizer freed: some 30 MB
    return model


def place(
    bundle: Bundle,
    backend: str | None,
    device: str | int | None,
    shipped: PathLike | None,
    max_batch: int | None,
    max_length: int | None,
    checked: bool = True,
) -> tuple[Placement, Limits]:
    """Chooses the device, and finds or builds the engines if it needs any."""
    limits = checked_limits(bundle, max_batch, max_length)
    backend, gpu = choose_device(bundle, backend, device)
    if backend == "onnxruntime" or gpu is None:
        kernels = None if shipped is None else _shipped_kernels(bundle, Path(shipped).expanduser())
        return Placement(bundle, gpu, kernels=kernels), limits
    if shipped is None:
        return Placement(bundle, gpu, cached_engines(bundle, gpu, limits, Progress(), checked=checked)), limits

    from twostroke.runtime.backends.tensorrt.shipping import shipped_engines

    engines = shipped_engines(bundle, Path(shipped).expanduser(), gpu)
    spec = engines.spec
    limits = Limits(max_batch or spec.max_batch, max_length or spec.max_length)
    if limits.max_batch > spec.max_batch or limits.max_length > spec.max_length:
        raise TwostrokeError(
            f"these engines were built for max_batch={spec.max_batch} and max_length={spec.max_length}. "
            "Ask for no more, or build them again."
        )
    return Placement(bundle, gpu, engines), limits


def _shipped_kernels(bundle: Bundle, folder: Path) -> "ShippedKernels":
    from twostroke.cpu_kernels import shipping

    if bundle.target.backend == "tensorrt":
        raise TwostrokeError("engines are for the tensorrt backend. Leave them out, or choose that backend.")
    if not shipping.can_use_kernels(bundle):
        raise TwostrokeError(f"{runs_as_it_is(bundle)}. Leave out --engines (engines=).")
    return shipping.shipped_kernels(bundle, folder)


def runs_as_it_is(bundle: Bundle) -> str:
    kind = "module" if isinstance(bundle.manifest, ModuleManifest) else "bundle"
    return f"onnxruntime runs a {bundle.target.name} {kind} as it is"


def cached_engines(
    bundle: Bundle,
    gpu: Gpu | None,
    limits: Limits,
    progress: Progress,
    layout: Layout | None = None,
    attention: AttentionKind = "plugin",
    checked: bool = True,
    sm: int | None = None,
) -> "Engines":
    """Parity takes them unchecked, to report on them. `load` never serves such engines before it has checked them."""
    from twostroke.runtime.backends.tensorrt import store

    def check(built: "Engines") -> None:
        if gpu and checked:
            check_once(Placement(bundle, gpu, built), progress)

    spec = store.choose_spec(bundle, gpu, limits, layout, attention, sm)
    return store.cached_engines(bundle, spec, gpu, check, progress)


def check_once(placement: Placement, progress: Progress) -> None:
    """Raises unless this code, on this kind of GPU, has given torch's logits."""

    def check(record: Path) -> None:
        from twostroke.checker.comparison import Comparison
        from twostroke.checker.token_choice import check_token_choice

        progress(f"checking {placement.name} against torch")
        report = Comparison(placement).report()
        if not report.passed:
            raise TwostrokeError(f"{placement.name} does not give torch's answers, so it is not used.\n{report}")
        if isinstance(placement.bundle.manifest, DecoderManifest):
            check_token_choice(placement)
        progress(report.headline())
        record.write_text(str(report))

    assert placement.gpu is not None
    files = (
        (names.REFERENCE,) if placement.engines else (names.REFERENCE, names.WEIGHTS, *placement.bundle.manifest.graphs)
    )
    digests = [file_digest(placement.bundle.file(file)) for file in files]
    if placement.engines:
        from twostroke.runtime.backends.tensorrt.store import kernels_digest

        runner = (placement.engines.digest, placement.engines.spec, kernels_digest(placement.bundle, placement.gpu))
    else:
        runner = import_module("onnxruntime").__version__
    cached_file(f"checked-{fingerprint(digests, runner, placement.gpu.name, VERSION)}", check)


def checked_limits(bundle: Bundle, max_batch: int | None, max_length: int | None) -> Limits:
    manifest = bundle.manifest
    if isinstance(manifest, ModuleManifest):  # these bound only its engine's profile
        return Limits(int(max_batch or 64), int(max_length or 512))
    if max_length is not None and max_length > manifest.max_length:
        raise TwostrokeError(f"max_length is {max_length:,}, and {describe_capacity(manifest)}. Lower max_length.")
    default_batch = 64 if isinstance(manifest, EncoderManifest) else 8
    return Limits(int(max_batch or default_batch), int(max_length or manifest.max_length))


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        most = {"max_batch": 4096, "threads": MOST_THREADS}.get(name, 2**62)
        if count is not None and not (is_integer(count) and 1 <= count <= most):
            raise TwostrokeError(f"{name} must be a whole number from 1 to {most:,}, not {count!r}.")
