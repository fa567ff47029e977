"""Whatever befalls the per-user cache, a load gives right answers."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from tests.cpu.compilers import compiler
from tests.cpu.graphs import rewritten
from tests.cpu.test_library import assert_right
from tests.damage import DAMAGES
from tests.helpers import python
from twostroke.cpu_kernels import build, library, rewrite
from twostroke.user_cache import read_entry

pytestmark = pytest.mark.filterwarnings("error:twostroke")
KINDS = ["cpu-kernels", "cpu-graph", "cpu-verdict"]


@pytest.fixture(scope="module")
def filled(exported, tmp_path_factory):
    folder, bundle, best = tmp_path_factory.mktemp("filled"), exported(), library.runnable_sets()[0]
    quick = compiler(folder / "cxx", {best: build.compile_library(best)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWOSTROKE_CACHE", str(folder / "cache"))
        patch.setenv("CXX", quick)
        assert_right(bundle)
    return folder


@pytest.fixture
def cache(filled, tmp_path, monkeypatch):
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(filled / "cxx"))
    return shutil.copytree(filled / "cache", tmp_path / "cache")


def make_read_only(cache, monkeypatch):
    """Permissions would not stop root."""

    def guard(method, writes=lambda *_, **__: True):
        def guarded(path, *arguments, **options):
            if path.parent == cache and writes(*arguments, **options):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return method(path, *arguments, **options)

        monkeypatch.setattr(Path, method.__name__, guarded)

    guard(Path.open, lambda mode="r", *_, **__: "r" not in mode)
    for method in Path.touch, Path.unlink, Path.replace:
        guard(method)


def assert_sound(cache):
    assert [read_entry(next(cache.glob(f"{kind}-*")).name) is None for kind in KINDS] == [False] * 3


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_cache_in_which_every_file_is_damaged_is_made_again(cache, exported, damage):
    for file in cache.iterdir():
        file.write_bytes(DAMAGES[damage](file.read_bytes() or b"lock"))
    assert_right(exported())
    assert_sound(cache)


@pytest.mark.parametrize("kind", KINDS)
def test_one_damaged_entry_is_made_again_or_if_read_only_warned_of(cache, exported, monkeypatch, kind):
    (file,) = cache.glob(f"{kind}-*")
    file.write_bytes(DAMAGES["flipped"](file.read_bytes()))
    with monkeypatch.context() as patch:
        make_read_only(cache, patch)
        patch.setattr(library, "_unsaved", {})
        with pytest.warns(UserWarning, match=f"{file.name} is damaged"):
            assert_right(exported())
    assert_right(exported())
    assert_sound(cache)


@pytest.mark.parametrize("moved", [False, True], ids=["same-cpu", "another-cpu"])
def test_a_sound_cache_works_read_only_with_no_compiler(cache, exported, monkeypatch, moved):
    monkeypatch.setenv("CXX", "no-such-c++")
    make_read_only(cache, monkeypatch)
    if moved:
        other = library._cpu() | {"model": "another"}
        monkeypatch.setattr(library, "_cpu", lambda: other)
    else:
        monkeypatch.setattr(library, "find_fault", None)
    assert_right(exported())
    monkeypatch.setattr(library, "find_fault", None)  # the process remembers what the cache could not
    assert_right(exported())


@pytest.mark.full
def test_a_cached_graph_is_made_from_the_bytes_that_name_it(cache, bundle, exported, monkeypatch):
    other = exported("gpt2") / "prefill.onnx"

    def replaced_meanwhile(graph, real=rewrite.rewritten):
        shutil.copy(other, bundle / "prefill.onnx")
        return real(graph)

    next(cache.glob("cpu-graph-*")).unlink()
    monkeypatch.setattr(rewrite, "rewritten", replaced_meanwhile)
    rewritten(bundle / "prefill.onnx", library.ort.SessionOptions())
    assert_right(exported())


def test_a_loaded_model_outlives_its_cached_library(cache, exported):
    code = """
import pathlib, twostroke
model = twostroke.load(sys.argv[1])
before = model.forward([5, 6, 7])
for file in pathlib.Path(sys.argv[2]).iterdir():
    file.write_bytes(b"")
print((model.forward([5, 6, 7]) == before).all(), "cpu-kernels" in open("/proc/self/maps").read())"""
    assert python(code, exported(), cache).stdout == "True True\n"
