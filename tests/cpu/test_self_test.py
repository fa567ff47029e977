"""No library runs in the user's process before it has given right answers in another."""

import sys
from unittest import mock

import pytest

from tests.cpu.compilers import compiler, stub
from tests.cpu.faults import UNSCALED_MERGE
from tests.cpu.test_library import assert_right
from tests.helpers import python
from twostroke.cpu_kernels import build, library, self_test
from twostroke.doctor import diagnosis
from twostroke.user_cache import write_entry

pytestmark = pytest.mark.filterwarnings("error:twostroke")
FAST, *_, PLAIN = build.INSTRUCTION_SETS


@pytest.fixture(scope="module")
def sound():
    return build.compile_library(PLAIN)


@pytest.fixture
def install(sound, exported, tmp_path, monkeypatch):
    """A machine with an empty cache and two instruction sets. Returns a way to say what its compiler makes of each."""
    exported()
    monkeypatch.setenv("TWOSTROKE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "runnable_sets", lambda: [FAST, PLAIN])
    return lambda libraries, name="cxx": monkeypatch.setenv("CXX", compiler(tmp_path / name, libraries))


@pytest.fixture
def tested(monkeypatch):
    spy = mock.Mock(wraps=self_test.find_fault)
    monkeypatch.setattr(library, "find_fault", spy)
    return spy


@pytest.mark.full
def test_a_library_that_is_wrong_gives_way_to_the_next(install, sound, library_with, exported, tmp_path, tested):
    install({FAST: library_with(UNSCALED_MERGE), PLAIN: sound})
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"on AVX2, .*\[AVX-512 with VNNI\] .* attention \(its answer is wrong"):
            assert_right(exported())
    assert (tested.call_count, (tmp_path / "cxx.calls").read_text()) == (2, "\n\n")  # the second load did neither
    assert "AVX2 passed its tests" in diagnosis()

    install({FAST: sound}, "another")
    assert_right(exported())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("illegal", "Illegal instruction"),
        ("segfault", "Segmentation fault"),
        ("hang", "did not finish"),
        ("exit", "ended the process"),
        ("unlinked", "of_another_libc"),
    ],
)
def test_a_library_that_crashes_leaves_the_work_to_onnxruntime(install, exported, tmp_path, monkeypatch, name, cause):
    install({PLAIN: stub(tmp_path, name)})
    if name == "hang":
        monkeypatch.setattr(self_test, "TIME_LIMIT", 1)
    with pytest.warns(UserWarning, match=f"without its CPU kernels.*{cause}"):
        assert_right(exported())


def test_a_set_that_the_compiler_does_not_know_gives_way_to_the_next(install, sound, exported):
    install({PLAIN: sound})
    with pytest.warns(UserWarning, match=r"on AVX2, .*unknown option"):
        assert_right(exported())


def test_a_cached_library_from_another_system_is_compiled_again(install, sound, exported, tmp_path):
    install({FAST: sound})
    write_entry(build.library_name(FAST), stub(tmp_path, "unlinked").read_bytes())
    assert_right(exported())
    assert library.kernel_library().content == sound.read_bytes()


def test_a_verdict_holds_for_one_library_cpu_and_onnxruntime(install, sound, monkeypatch, tested):
    install({FAST: sound})
    changes = [
        lambda: None,
        lambda: write_entry(build.library_name(FAST), sound.read_bytes() + b"\0"),
        lambda: monkeypatch.setattr(library, "_cpu", lambda: {"model": "another"}),
        lambda: monkeypatch.setattr(library.ort, "__version__", "another"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert library.kernel_library() == library.kernel_library()
        assert tested.call_count == count


def test_tests_that_cannot_run_are_no_pass_and_are_not_remembered(install, sound, exported):
    install({FAST: sound})
    with mock.patch.object(sys, "executable", "/bin/true"), pytest.warns(UserWarning, match="could not be run"):
        assert_right(exported())
    assert_right(exported())


def test_the_tests_need_only_numpy_and_onnxruntime(sound):
    code = f"import runpy; runpy.run_module('{self_test.__name__}', run_name='__main__')"
    with sound.open("rb") as file:
        run = python(code, 100, without=["torch", "onnx", "onnx_ir", "ml_dtypes", "pytest"], stdin=file)
    assert run.stdout.endswith("passed\n"), run.stderr
