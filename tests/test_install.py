"""Installed outside the checkout, as a user would have it."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.families import family, tiny_tokenizer

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.full


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_exports_and_generates(tmp_path, route):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    source = next(tmp_path.glob("*.whl")) if route == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-deps", source)
    # The dependencies are borrowed. A folder named in a .pth file is not searched for more of them, so the checkout's
    # editable install stays out of sight.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert str(tmp_path) in run("env/bin/python", "-c", "import twostroke; print(twostroke.__file__)", env=clean)

    family("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    run("env/bin/twostroke", "export", "model", "--target", "tensorrt", env=clean)
    assert (
        run("env/bin/twostroke", "generate", "bundles/model", "fox", "--backend", "onnxruntime", env=clean)[:3] == "fox"
    )
