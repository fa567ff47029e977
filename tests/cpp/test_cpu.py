"""The C++ onnxruntime backend, with onnxruntime's own kernels and with those of `twostroke build -o`."""

import fcntl
import os
import re
import subprocess
from pathlib import Path

import pytest

import twostroke
from tests.cpp.programs import ROOT, flags, without_python
from tests.cpu.conftest import faulty_build  # noqa: F401
from tests.cpu.faults import FAULTS
from tests.cpu.folders import REFUSALS, crashing, flip_a_bit, replace_builds, with_wrong_gelu
from tests.families import EVERY_FAMILY, family
from tests.helpers import GPT2, lengths, reseal, stored_weight, tokens
from tests.tiny import VOCAB
from twostroke.cpu_kernels import library, shipping
from twostroke.export import export_model

needs_kernels = pytest.mark.skipif(not library.runnable_sets(), reason="the kernels need an x86-64 CPU with AVX2")

# Many tokens end a sequence, so rows leave the batch at different steps.
SAMPLED = {"do_sample": True, "seed": 3, "max_new_tokens": 20, "eos_token_id": list(range(0, VOCAB, 12))}
SHORT = ("--token-ids", "5 6 7", "--max-new-tokens=4")
GETENV_SPY = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
extern "C" char* getenv(const char* name) {
  static char off[] = "1";
  char* value = reinterpret_cast<char* (*)(const char*)>(dlsym(RTLD_NEXT, "getenv"))(name);
  if (strcmp(name, "ORT_DISABLE_TELEMETRY")) return value;
  fprintf(stderr, "telemetry is %s\n", value && !strcmp(value, off) ? "off" : "on");
  return off;  // so that a failing test sends nothing
}
"""


@pytest.fixture(params=["onnxruntime", pytest.param("kernels", marks=needs_kernels)])
def engines_for(request, tmp_path, monkeypatch):
    """Gives the flags with which C++ runs a bundle on the kernels that Python then uses."""
    if request.param == "kernels":
        return lambda path: ("--engines", twostroke.build(path, tmp_path / "engines"))

    def without_kernels(_):
        monkeypatch.setenv(library.SWITCH, "0")
        return ()

    return without_kernels


@pytest.fixture
def folder(exported, tmp_path):
    if not library.runnable_sets():
        pytest.skip("the kernels need an x86-64 CPU with AVX2")
    return twostroke.build(exported(), tmp_path / "内核 folder")


def assert_equals_python(build, path, arguments, prompts, **options):
    """Returns the tokens."""
    with twostroke.load(path) as model:
        expected = [result.token_ids for result in model.generate(prompts, **options)]
    assert [row["token_ids"] for row in build.generate(path, prompts, *arguments, **options)] == expected
    return expected


def unequal_prompts():
    """More than one pass takes, and more than one group."""
    return [tokens(length, seed) for seed, length in enumerate((1, 140, 7, 40, 2, 139, 138, 130, 3, 65))]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_every_family_gives_pythons_tokens(plain, exported, engines_for, name):
    path = exported(name)
    found = assert_equals_python(plain, path, engines_for(path), unequal_prompts(), **SAMPLED)
    assert len(set(map(len, found))) > 2


def test_a_hybrid_keeps_within_its_memory(sanitized, exported, engines_for):
    path = exported("qwen3_5_text")
    assert_equals_python(sanitized, path, engines_for(path), unequal_prompts(), **SAMPLED)


def test_the_cache_grows_while_sequences_decode(plain, exported, engines_for):
    options = SAMPLED | lengths(140)
    assert_equals_python(plain, exported(), engines_for(exported()), [tokens(2), tokens(9)], **options)


@pytest.mark.parametrize("name", ["decoder", "quantized"])
def test_format_1_gives_pythons_tokens(plain, engines_for, name):
    path = ROOT / "tests/data/format-1" / name
    assert_equals_python(plain, path, engines_for(path), [[5, 6, 7], [9]], max_new_tokens=10)


@pytest.fixture(scope="module", params=["int8", pytest.param("int4", marks=pytest.mark.full)])
def quantized(request, tmp_path_factory):
    """On the kernels, its cache has 16 bits."""
    path = tmp_path_factory.mktemp("quantized") / "bundle"
    export_model(family("llama"), path, "cpu", quantize=request.param, max_loss=10, progress=False)
    return path


def test_a_quantized_bundle_gives_pythons_tokens(plain, quantized, engines_for):
    assert_equals_python(plain, quantized, engines_for(quantized), unequal_prompts(), **SAMPLED)


def test_a_loaded_model_needs_none_of_its_files(plain, bundle, engines_for):
    arguments = [bundle, *engines_for(bundle), "--token-ids", "5 6 7", "--max-batch=1"]
    arguments += flags(do_sample=True, seed=1, num_return_sequences=30, min_new_tokens=100, max_new_tokens=100)
    expected = plain.run(*arguments).stdout

    # The program waits at a full pipe, with most of its work still to do.
    reading, writing = os.pipe()
    assert len(expected) > 2 * fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    with (
        subprocess.Popen([plain.program, *arguments], stdout=writing, env=without_python()),
        os.fdopen(reading, "rb", 0) as out,
    ):
        os.close(writing)
        first = out.read(1)
        for file in bundle.parent.glob("*/*.*"):
            os.truncate(file, 0)
        assert (first + out.readall()).decode() == expected


def test_onnxruntime_finds_its_telemetry_turned_off(plain, exported, tmp_path):
    spy = tmp_path / "spy.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", spy], input=GETENV_SPY, text=True, check=True)
    asked = re.findall("telemetry is (.*)", plain.run(exported(), *SHORT, LD_PRELOAD=spy).stderr)
    assert set(asked) == {"off"}


@pytest.mark.full
def test_onnxruntime_holds_a_tied_embedding_once(plain, exported):
    path = exported(GPT2)
    command = [plain.program, path, "Hello", *flags(**lengths(900))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=without_python()) as process:
        process.stdout.read(len("Hello") + 1)
        status = Path(f"/proc/{process.pid}/status").read_text()
        process.kill()
    assert 1024 * int(re.search(r"VmRSS:\s+(\d+)", status)[1]) < 1.2 * (path / "weights.bin").stat().st_size


@pytest.mark.parametrize("case", REFUSALS)
def test_an_unusable_folder_is_refused(build, exported, folder, case):
    damage, words = REFUSALS[case]
    damage(folder)
    assert re.search(words, build.error(exported(), *SHORT, "--engines", folder))


def test_the_folder_of_other_weights_is_refused(plain, bundle, folder):
    stored_weight(bundle, "down_proj")[0] += 1
    reseal(bundle)
    assert "built for another bundle" in plain.error(bundle, *SHORT, "--engines", folder)


def test_a_build_with_wrong_answers_gives_way_to_the_next(plain, exported, folder):
    replace_builds(folder, first=with_wrong_gelu, second=bytes)
    run = plain.run(exported(), *SHORT, "--engines", folder)
    assert re.match(r"warning: .* on second, more slowly: \[first\] .*Gelu tanh .*its answer is wrong", run.stderr)
    assert run.stdout == plain.run(exported(), *SHORT).stdout


@pytest.mark.parametrize(
    ("first", "second", "causes"),
    [("illegal", "exit", "Illegal instruction.*ended the process"), ("segfault", "unlinked", "Segm.*of_another_libc")],
)
def test_builds_that_crash_are_named(plain, exported, folder, tmp_path, first, second, causes):
    replace_builds(folder, first=crashing(tmp_path, first), second=crashing(tmp_path, second))
    assert re.search(f"none of the kernels .*{causes}", plain.error(exported(), *SHORT, "--engines", folder))


@pytest.mark.full
def test_the_recorded_answers_find_a_fault_on_any_path(plain, exported, folder, faulty_build):  # noqa: F811
    replace_builds(folder, faulty=lambda _: faulty_build.read_bytes())
    arguments = exported(), *SHORT, "--engines", folder
    for number, (*_, named) in enumerate(FAULTS):
        assert named in plain.error(*arguments, PLANTED_FAULT=str(number), TWOSTROKE_CACHE="")
    assert plain.run(*arguments, PLANTED_FAULT="-1", TWOSTROKE_CACHE="").returncode == 0


def test_the_recorded_answers_replay_under_the_sanitizers(sanitized, exported, folder):
    run = sanitized.run(exported(), *SHORT, "--engines", folder, TWOSTROKE_CACHE="")
    assert (run.returncode, "warning" in run.stderr) == (0, False), run.stderr


def test_a_pass_is_remembered_where_there_is_a_cache(plain, exported, folder, tmp_path):
    arguments = exported(), *SHORT, "--engines", folder
    cache = {"TWOSTROKE_CACHE": tmp_path / "cache"}
    expected = plain.run(*arguments, **cache).stdout
    assert expected
    assert plain.run(*arguments, TWOSTROKE_CACHE="").stdout == expected  # and no HOME

    flip_a_bit(folder / shipping.TENSORS)  # which only the tests read
    assert plain.run(*arguments, **cache).stdout == expected
    assert "known-answers.zlib: it is truncated or changed" in plain.error(*arguments, TWOSTROKE_CACHE="/dev/null/x")
