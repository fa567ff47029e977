"""The library, as another program uses it."""

import re
import subprocess

from tests.cpp.programs import ROOT, without_python


def test_the_public_interface(build, bundle):
    run = build.run(bundle, program="library")
    assert run.returncode == 0, run.stderr


def output_of(*command, **options):
    run = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def run_path(file):
    return re.search(r"path: \[(.*)\]", output_of("readelf", "--dynamic", file))[1].split(":")


def test_no_library_is_looked_for_in_the_current_folder(plain):
    for file in plain.program, plain.folder / "libtwostroke.so":
        assert all(entry.startswith(("/", "$ORIGIN")) for entry in run_path(file))


def test_an_install_works_moved_and_the_manuals_project_finds_it(plain, exported, tmp_path):
    output_of("cmake", "--install", plain.folder, "--prefix", tmp_path / "installed")
    prefix = (tmp_path / "installed").rename(tmp_path / "moved here")
    program = prefix / "bin/twostroke-generate"
    assert run_path(program) + run_path(prefix / "lib/libtwostroke.so") == ["$ORIGIN/../lib", "$ORIGIN"]
    libraries = output_of("ldd", program)
    assert str(ROOT / "build") not in libraries
    assert "python" not in libraries.replace(str(tmp_path), "")
    assert output_of(program, exported(), "the", env=without_python()).startswith("the")

    blocks = dict(re.findall(r"^```(cmake|cpp)\n(.*?)^```", (ROOT / "docs/cpp.md").read_text(), re.M | re.S))
    (tmp_path / "CMakeLists.txt").write_text(blocks["cmake"])
    (tmp_path / "main.cpp").write_text(blocks["cpp"])
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "build")
    (tmp_path / "bundles").mkdir()
    (tmp_path / "bundles/gpt2").symlink_to(exported())
    assert "32 tokens" in output_of(tmp_path / "build/app", cwd=tmp_path, env=without_python())
