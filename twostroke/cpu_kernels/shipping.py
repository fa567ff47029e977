"""A folder with what a host needs to run a bundle on the kernels, with no compiler, and from C++ with no Python.

cpp/src/onnxruntime/kernels.cpp reads it too.
"""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, ModuleManifest, damaged, write_json
from twostroke.bundle.publish import publishing
from twostroke.bundle.shipped import check_holds_only, read_checked
from twostroke.cpu_kernels import library
from twostroke.cpu_kernels.build import INSTRUCTION_SETS, Instructions, compile_library
from twostroke.errors import TwostrokeError, summary
from twostroke.progress import Progress
from twostroke.user_cache import sha256_of
from twostroke.version import VERSION

INDEX = "kernels.json"
GRAPH = "graph.onnx"
CASES = "known-answers.json"
TENSORS = "known-answers.zlib"

check_shippable = partial(check_holds_only, INDEX, re.compile(r"graph\.onnx|known-answers\.(json|zlib)|avx[\w-]+\.so"))


class Build(msgspec.Struct, frozen=True):
    name: str
    file: str
    instructions: Instructions


class _AnyIndex(msgspec.Struct, frozen=True):
    """What the index of every release has."""

    release: str


class Index(_AnyIndex, frozen=True):
    bundle: dict[str, str]  # the SHA-256 of the graph and the weights that it was built for
    files: dict[str, str]  # each one's SHA-256, by name
    builds: tuple[Build, ...]  # the fastest first


class ShippedKernels(NamedTuple):
    instructions: str
    library: bytes  # which passed the tests on this machine
    graph: bytes  # the bundle's, rewritten to call it


def can_use_kernels(bundle: Bundle) -> bool:
    return not bundle.target.on_gpu and not isinstance(bundle.manifest, ModuleManifest)


def fill_cache(bundle: Bundle) -> library.Library:
    """Does the work of a first load on this machine."""
    try:
        chosen = library.kernel_library()
    except TwostrokeError as error:
        raise TwostrokeError(f"the CPU kernels cannot be built for this machine: {error}") from error
    _rewritten_graph(bundle)
    return chosen


def ship(bundle: Bundle, out: Path, jobs: int, progress: Progress) -> None:
    from twostroke.cpu_kernels.self_test.recording import recorded

    progress(f"compiling the kernels for {len(INSTRUCTION_SETS)} instruction sets")
    libraries = _sound_builds(jobs, progress)
    progress("rewriting the graph, and recording the kernels' tests")
    recording = recorded()
    files = {build.file: content for build, content in libraries.items()}
    files[GRAPH] = _rewritten_graph(bundle)
    files[CASES] = recording.cases
    files[TENSORS] = recording.tensors
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with publishing(out, check_shippable) as staged:
        for name, content in files.items():
            (staged / name).write_bytes(content)
        write_json(staged / INDEX, Index(VERSION, _identity(bundle), digests, tuple(libraries)))


def shipped_kernels(bundle: Bundle, folder: Path) -> ShippedKernels:
    """The fastest build that this machine can run, and on which it passes its tests."""
    index = _read_index(folder)
    if index.bundle != _identity(bundle):
        raise TwostrokeError(
            f"the kernels in {folder} were built for another bundle than {bundle.path}. Build them again."
        )

    def read(name: str) -> bytes:
        if name not in index.files:
            raise _damaged_index(folder, f"it does not list {name}")
        return read_checked(folder / name, index.files[name])

    graph = read(GRAPH)
    runnable = library.runnable_sets()
    faults: dict[str, str] = {}
    for build in index.builds:
        if build.instructions not in runnable:
            continue
        content = read(build.file)
        fault = library.fault_here(content)
        if fault is None:
            if faults:
                library.warn_of_slower(build.name, library.describe_faults(faults))
            return ShippedKernels(build.name, content, graph)
        faults[build.name] = f"the library {fault}."
    if not faults:
        raise TwostrokeError(
            f"this CPU can run none of the kernels in {folder}, which need x86-64 with AVX2 at least. "
            "Leave out --engines (engines=)."
        )
    raise TwostrokeError(
        f"none of the kernels in {folder} work on this machine: {library.describe_faults(faults)} "
        "Build them again on a system like this one, or leave out --engines (engines=)."
    )


def _sound_builds(jobs: int, progress: Progress) -> dict[Build, bytes]:
    """A build that does not compile, or that this machine runs and finds wrong, is left out."""
    pool = ThreadPoolExecutor(jobs)
    pending = {instructions: pool.submit(_sound_library, instructions) for instructions in INSTRUCTION_SETS}
    try:
        wait(pending.values())
    finally:
        pool.shutdown(cancel_futures=True)  # so that an interrupt starts no more compilers
    libraries = {}
    faults = {}
    for instructions, name in INSTRUCTION_SETS.items():
        build = Build(name, f"{name.lower().replace(' ', '-')}.so", instructions)
        try:
            libraries[build] = pending[instructions].result()
        except TwostrokeError as error:
            faults[name] = str(error)
    if not libraries:
        raise TwostrokeError(f"the CPU kernels cannot be built: {library.describe_faults(faults)}")
    if faults:
        progress.warn(f"some builds of the CPU kernels are left out: {library.describe_faults(faults)}")
    return libraries


def _sound_library(instructions: Instructions) -> bytes:
    content = compile_library(instructions).read_bytes()
    fault = library.fault_here(content) if instructions in library.runnable_sets() else None
    if fault:
        raise TwostrokeError(f"the library {fault}. Set CXX to another compiler.")
    return content


def _read_index(folder: Path) -> Index:
    try:
        text = (folder / INDEX).read_text(encoding="utf-8-sig")
        release = msgspec.json.decode(text, type=_AnyIndex).release
        if release != VERSION:
            raise TwostrokeError(
                f"the kernels in {folder} were built by twostroke {release}, and this is {VERSION}. Build them again."
            )
        return msgspec.json.decode(text, type=Index)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise TwostrokeError(
            f"{folder} holds no CPU kernels: it has no {INDEX}. Make them with `twostroke build BUNDLE -o DIR`."
        ) from error
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise _damaged_index(folder, summary(error)) from error


def _damaged_index(folder: Path, cause: str) -> TwostrokeError:
    return TwostrokeError(f"cannot read {folder / INDEX}: {cause}. Copy the whole folder again, or build it again.")


def _served_graph(bundle: Bundle) -> str:
    """A decoder is served by prefill.onnx alone."""
    return bundle.manifest.graphs[0]


def _rewritten_graph(bundle: Bundle) -> bytes:
    name = _served_graph(bundle)
    try:
        return library.graph_for_kernels(bundle.file(name).read_bytes())
    except Exception as error:  # protobuf's and onnx's errors share no narrower base
        raise damaged(bundle.path / name, summary(error)) from error


def _identity(bundle: Bundle) -> dict[str, str]:
    """Format 1 records no digest of its graphs."""
    graph = _served_graph(bundle)
    return {graph: sha256_of(bundle.file(graph)), names.WEIGHTS: bundle.manifest.sha256[names.WEIGHTS]}
