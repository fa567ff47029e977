"""Chooses the fastest build of the kernels that gives right answers on this machine, and puts it into a session."""

import hashlib
import os
import warnings
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import msgspec
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from twostroke.cpu_kernels.build import (
    INSTRUCTION_SETS,
    Instructions,
    compile_library,
    compiler_identity,
    library_name,
    source_digests,
)
from twostroke.cpu_kernels.loading import configure, register
from twostroke.cpu_kernels.self_test import NotTestedError, find_fault
from twostroke.errors import TwostrokeError, UnavailableError, summary
from twostroke.user_cache import cache_root, cached_bytes, fingerprint, locked, read_entry, write_entry

SWITCH = "TWOSTROKE_CPU_KERNELS"
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "model name", "stepping", "microcode", "flags")
_RETRY = "Set CXX to another compiler, or run `twostroke doctor` to try again."
_unsaved: dict[Path, bytes] = {}  # verdicts that a read-only cache could not take


class Library(NamedTuple):
    instructions: str
    path: Path  # in the cache
    content: bytes  # which passed the tests
    faults: str  # why no faster build is used


class _Verdict(msgspec.Struct):
    passed: Instructions | None = None
    digest: str = ""  # of the library that passed
    faults: dict[str, str] = {}  # of the builds before it, by name
    circumstances: str = ""  # the faults stand for as long as these do


def runnable_sets() -> list[Instructions]:
    flags = set(_cpu().get("flags", "").split())
    return [each for each in INSTRUCTION_SETS if flags.issuperset(each)]


def kernel_library(afresh: bool = False) -> Library:
    """Raises if no build can run here. With `afresh`, the tests run even if their verdict is remembered."""
    if os.environ.get(SWITCH) == "0":
        raise UnavailableError(f"{SWITCH} is 0.")
    sets = runnable_sets()
    if not sets:
        raise UnavailableError("they need an x86-64 CPU with AVX2.")
    record = cache_root() / f"cpu-verdict-{_test_key(list(map(library_name, sets)))}"

    remembered = None if afresh else _remembered(record, sets)
    verdict, content = remembered or _decide(record, sets, afresh)
    if verdict.passed is None:
        raise TwostrokeError(describe_faults(verdict.faults))
    path = cache_root() / library_name(verdict.passed)
    return Library(INSTRUCTION_SETS[verdict.passed], path, content, describe_faults(verdict.faults))


def has_kernels() -> bool:
    try:
        kernel_library()
    except (TwostrokeError, OSError):
        return False
    return True


def fault_here(content: bytes) -> str | None:
    """What a library does wrong on this machine. A pass is remembered, if there is a cache to keep it in."""
    name = f"cpu-passed-{_test_key(_digest(content))}"
    with suppress(TwostrokeError):
        if read_entry(name) is not None:
            return None
    fault = find_fault(content)
    if fault is None:
        with suppress(TwostrokeError), locked(name):
            write_entry(name, b"")
    return fault


def register_kernels(options: ort.SessionOptions, afresh: bool = False) -> Library:
    try:
        library = kernel_library(afresh)
        register(options, library.content)
    except (OSError, Fail) as error:
        raise TwostrokeError(f"they cannot be loaded ({summary(error)}). Set {SWITCH}=0 to do without.") from error
    return library


def with_kernels(graph: bytes, weights: Path, options: ort.SessionOptions) -> bytes | None:
    """Registers the kernels, and returns the graph that uses them. None leaves it to onnxruntime's own."""
    try:
        library = register_kernels(options)
    except UnavailableError:
        return None
    except TwostrokeError as error:
        warnings.warn(f"twostroke is running without its CPU kernels, more slowly: {error}", stacklevel=1)
        return None
    if library.faults:
        warn_of_slower(library.instructions, library.faults)
    configure(options, weights)
    return graph_for_kernels(graph)


def graph_for_kernels(graph: bytes) -> bytes:
    def make() -> bytes:
        from twostroke.cpu_kernels.chain import chained
        from twostroke.cpu_kernels.rewrite import rewritten

        return chained(rewritten(graph))

    return cached_bytes(f"cpu-graph-{fingerprint(source_digests('*.py'), _digest(graph))}", make)


def warn_of_slower(instructions: str, faults: str) -> None:
    warnings.warn(f"twostroke is running its CPU kernels on {instructions}, more slowly: {faults}", stacklevel=1)


def describe_faults(faults: dict[str, str]) -> str:
    """From each build's, by its name. Each cause is given once."""
    causes = dict.fromkeys(faults.values())
    builds = {cause: ", ".join(name for name in faults if faults[name] == cause) for cause in causes}
    return " ".join(f"[{builds[cause]}] {cause}" for cause in causes)


def _test_key(libraries: object) -> str:
    """All that a verdict on them rests on."""
    return fingerprint(libraries, _cpu(), ort.__version__, source_digests("self_test/*.py"))


def _remembered(record: Path, sets: list[Instructions]) -> tuple[_Verdict, bytes] | None:
    """The verdict and its library, unless something that it rests on has changed."""
    saved = _unsaved.get(record) or read_entry(record.name)
    if saved is None:
        return None
    verdict = msgspec.json.decode(saved, type=_Verdict)
    if verdict.faults and verdict.circumstances != _circumstances(sets):
        return None
    if verdict.passed is None:
        return verdict, b""
    content = read_entry(library_name(verdict.passed))
    return (verdict, content) if content is not None and _digest(content) == verdict.digest else None


def _decide(record: Path, sets: list[Instructions], afresh: bool) -> tuple[_Verdict, bytes]:
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(record.name))
            is_locked = True
        except TwostrokeError:
            is_locked = False  # a read-only cache may still hold a sound library
        if not afresh and (remembered := _remembered(record, sets)):  # by another process, while this one waited
            return remembered

        verdict, content = _try_each(sets)
        if verdict.passed is None and not any(read_entry(library_name(each)) for each in sets):
            return verdict, content  # nothing compiled, and what the compiler lacks may be installed at any time
        _unsaved[record] = msgspec.json.encode(verdict)
        if is_locked:
            with suppress(TwostrokeError):
                write_entry(record.name, _unsaved[record])
                del _unsaved[record]
        if record.exists() and read_entry(record.name) is None:
            message = f"{record} is damaged and cannot be replaced, so each process tests the kernels again. Delete it."
            warnings.warn(message, stacklevel=1)
        return verdict, content


def _try_each(sets: list[Instructions]) -> tuple[_Verdict, bytes]:
    faults: dict[str, str] = {}
    for instructions in sets:
        try:
            content = _tested(instructions)
        except NotTestedError:
            raise
        except TwostrokeError as error:
            faults[INSTRUCTION_SETS[instructions]] = str(error)
        else:
            return _Verdict(instructions, _digest(content), faults, _circumstances(sets)), content
    return _Verdict(None, "", faults, _circumstances(sets)), b""


def _tested(instructions: Instructions) -> bytes:
    """A library that passes. One from the cache that fails is compiled again, since it may be another system's."""
    name = library_name(instructions)
    cached = read_entry(name)
    fault = None if cached is None else find_fault(cached)
    if cached is not None and fault is None:
        return cached
    try:
        content = compile_library(instructions, again=cached is not None).read_bytes()
    except TwostrokeError as error:
        if fault is None:
            raise
        raise TwostrokeError(f"the library {fault}, and {error}") from error
    if content != cached:
        fault = find_fault(content)
    if fault is not None:
        raise TwostrokeError(f"the library {fault}. {_RETRY}")
    return content


def _circumstances(sets: list[Instructions]) -> str:
    return fingerprint(compiler_identity(), [_digest(read_entry(library_name(each)) or b"") for each in sets])


def _cpu() -> dict[str, str]:
    """What tells this kind of CPU from another."""
    with Path("/proc/cpuinfo").open() as file:
        lines = [line.partition(":") for line in takewhile(str.strip, file)]  # the first processor's
    return {name.strip(): value.strip() for name, _, value in lines if name.strip() in _CPU_FIELDS}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
