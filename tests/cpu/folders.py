"""Folders from `twostroke build -o` with something wrong in them, which Python and C++ must treat alike."""

import hashlib
import json
import struct

from tests.cpu.compilers import stub
from tests.damage import DAMAGES
from tests.helpers import edit_json
from twostroke.cpu_kernels import library, shipping


def index_of(folder):
    return json.loads((folder / shipping.INDEX).read_text())


def runnable_builds(folder):
    """The fastest first."""
    return [build for build in index_of(folder)["builds"] if tuple(build["instructions"]) in library.runnable_sets()]


def with_wrong_gelu(content):
    """A library that loads and runs, with one constant changed."""
    constant = struct.pack("<f", 0.044715)
    assert constant in content
    return content.replace(constant, struct.pack("<f", 0.05))


def replace_builds(folder, **changes):
    """Each new one is this CPU's slowest, changed by a function. The index agrees, so only running them tells."""
    build = runnable_builds(folder)[-1]
    content = (folder / build["file"]).read_bytes()
    files = index_of(folder)["files"]
    builds = []
    for name, change in changes.items():
        changed = change(content)
        (folder / f"{name}.so").write_bytes(changed)
        files[f"{name}.so"] = hashlib.sha256(changed).hexdigest()
        builds.append(build | {"name": name, "file": f"{name}.so"})
    edit_json(folder / shipping.INDEX, files=files, builds=builds)


def crashing(folder, kind):
    return lambda _: stub(folder, kind).read_bytes()


def flip_a_bit(file):
    file.write_bytes(DAMAGES["flipped"](file.read_bytes()))


def _fastest(folder):
    return folder / runnable_builds(folder)[0]["file"]


def _need_unknown_instructions(folder):
    builds = [build | {"instructions": ["avx2", "avx1024"]} for build in index_of(folder)["builds"]]
    edit_json(folder / shipping.INDEX, builds=builds)


# What to do to a folder, and a pattern for the refusal.
REFUSALS = {
    "changed library": (lambda folder: flip_a_bit(_fastest(folder)), r"\.so.* is truncated or changed"),
    "missing library": (lambda folder: _fastest(folder).unlink(), r"cannot read .*\.so: .*Copy the whole folder"),
    "changed graph": (lambda folder: flip_a_bit(folder / shipping.GRAPH), r"graph\.onnx.* is truncated or changed"),
    "missing index": (lambda folder: (folder / shipping.INDEX).unlink(), r"holds no CPU kernels.*twostroke build"),
    "cut index": (
        lambda folder: (folder / shipping.INDEX).write_text('{"release": "0'),
        r"cannot read .*kernels\.json",
    ),
    "mistyped index": (lambda folder: edit_json(folder / shipping.INDEX, builds=[1]), r"cannot read .*kernels\.json"),
    "unlisted file": (lambda folder: edit_json(folder / shipping.INDEX, files={}), r"does not list graph\.onnx"),
    "another release": (
        lambda folder: edit_json(folder / shipping.INDEX, release="99.0", builds="of another form"),
        r"built by twostroke 99\.0, and this is",
    ),
    "another CPU": (_need_unknown_instructions, r"this CPU can run none of the kernels"),
}
