"""Folders of engines, and the per-user cache of them."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from twostroke import plugins
from twostroke.bundle import names
from twostroke.bundle.integrity import reading_by_path
from twostroke.bundle.manifest import Bundle, DecoderManifest, write_json
from twostroke.bundle.publish import publishing
from twostroke.errors import TwostrokeError, summary
from twostroke.plugins.compile import source_fingerprint
from twostroke.progress import Progress
from twostroke.runtime.backends.gpu import Device, Gpu
from twostroke.runtime.backends.tensorrt import builder, spec
from twostroke.runtime.backends.tensorrt.library import load_tensorrt
from twostroke.runtime.backends.tensorrt.spec import AttentionKind, CheckPlan, EngineSpec, Layout
from twostroke.runtime.batch import Limits
from twostroke.user_cache import file_digest, fingerprint, locked

INDEX = "engines.json"
_WORKSPACE_SM = 80  # without a GPU, the kernels are asked only how much workspace they need


class ShippedKernels(msgspec.Struct, frozen=True):
    sm: int
    cuda: int  # the major version of the runtime in the library
    sha256: str

    @property
    def file(self) -> str:
        return f"kernels-sm{self.sm}.so"


class ForCpp(msgspec.Struct, frozen=True):
    """What the C++ runtime reads about a decoder's engines, so that it derives none of it again."""

    bundle_files: dict[str, str]  # the SHA-256 of each that the engines and their check rest on
    kernels_header: str  # the SHA-256 of the kernels' C interface
    step_tokens: int
    max_tokens: int
    table_width: int
    max_pages: int
    check: CheckPlan


class Index(msgspec.Struct, frozen=True):
    spec: EngineSpec
    files: dict[str, str]  # each engine's SHA-256, by name
    kernels: tuple[ShippedKernels, ...] = ()  # the cache keeps its own apart from the engines
    for_cpp: ForCpp | None = None  # only in a shipped folder


@dataclass(frozen=True)
class Engines:
    path: Path
    spec: EngineSpec
    digest: str  # of the engine files
    kernels: tuple[ShippedKernels, ...] = ()


Check = Callable[[Engines], None]


def choose_spec(
    bundle: Bundle,
    gpu: Gpu | None,
    limits: Limits,
    layout: Layout | None = None,
    attention: AttentionKind = "plugin",
    sm: int | None = None,
) -> EngineSpec:
    """`sm` is the architecture to build for where there is no GPU."""
    architecture = f"sm_{sm}" if sm else None
    weight_bytes = bundle.manifest.files[names.WEIGHTS]
    if not isinstance(bundle.manifest, DecoderManifest):
        layout = None
    elif layout is None:
        layout = "shared" if gpu and 2 * weight_bytes > gpu.memory / 2 else "split"
    weights = file_digest(bundle.file(names.WEIGHTS))
    graphs = [file_digest(bundle.file(file)) for file in bundle.manifest.graphs]
    files = [*sorted(Path(plugins.__file__).parent.glob("*.py")), Path(builder.__file__), Path(spec.__file__)]
    sources = [file.read_bytes() for file in files]
    return EngineSpec(
        bundle=fingerprint(weights, graphs, spec.attention_layers(bundle.manifest)),
        tensorrt=load_tensorrt().version,
        builder=fingerprint(source_fingerprint(), sources),
        gpu=f"{gpu.name}, sm_{gpu.sm}" if gpu else architecture,
        cache_bytes=gpu.memory - weight_bytes if gpu else None,
        layout=layout,
        attention=attention,
        max_batch=limits.max_batch,
        max_length=limits.max_length,
    )


def needs_kernels(bundle: Bundle) -> bool:
    """A decoder may have no attention, and still has its recurrent layers and the sampler."""
    return isinstance(bundle.manifest, DecoderManifest) or bool(spec.attention_layers(bundle.manifest))


def kernels_digest(bundle: Bundle, gpu: Gpu) -> str | None:
    """Of the library that this process calls from the bundle's engines."""
    return load_tensorrt().kernels_digest(gpu.sm) if needs_kernels(bundle) else None


def cached_engines(bundle: Bundle, wanted: EngineSpec, gpu: Gpu | None, check: Check, progress: Progress) -> Engines:
    """Builds them if they are missing. They enter the cache only if `check` returns."""
    with locked(f"engines-{fingerprint(wanted)}") as folder:
        with suppress(TwostrokeError):
            found = open_engines(folder)
            if found.spec == wanted:
                return found
        with publishing(folder, lambda _: None) as staged:
            with reading_by_path(bundle):
                _build(bundle, wanted, gpu, staged, progress)
            check(open_engines(staged))
        return open_engines(folder)


def open_engines(folder: Path) -> Engines:
    try:
        index = msgspec.json.decode((folder / INDEX).read_text(encoding="utf-8-sig"), type=Index)
        if index.files != {name: file_digest(folder / name) for name in index.spec.engines}:
            raise TwostrokeError(f"an engine in {folder} is truncated or changed. Copy it again, or build it again.")
    except (OSError, ValueError) as error:
        raise TwostrokeError(
            f"cannot read the engines in {folder}: {summary(error)}. Give a folder from `twostroke build -o`."
        ) from error
    return Engines(folder, index.spec, fingerprint(index.files), index.kernels)


def _build(bundle: Bundle, wanted: EngineSpec, gpu: Gpu | None, folder: Path, progress: Progress) -> None:
    library = load_tensorrt()
    files = {}
    if needs_kernels(bundle):
        library.use_kernels(wanted.sm or _WORKSPACE_SM, progress)
    for name, (graph, decodes) in wanted.engines.items():
        progress(f"building {name} with {library.version}")
        profiles = [wanted.profile(bundle.manifest, decode) for decode in decodes]
        timing_key = fingerprint(wanted.tensorrt, wanted.gpu)
        with Device(gpu).active() if gpu else nullcontext():
            engine = builder.build_engine(
                library, bundle.path / graph, profiles, wanted.attention, wanted.sm, timing_key, progress
            )
        (folder / name).write_bytes(engine)
        files[name] = hashlib.sha256(engine).hexdigest()
    write_json(folder / INDEX, Index(wanted, files))
