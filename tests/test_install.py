"""Installed outside the checkout, with the dependencies that a user's pip would choose."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import twostroke
from tests.helpers import GPT2, SMOLLM2
from tests.server.running import command
from tests.test_encoders import MINILM

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
GIT = "git+" + ROOT.as_uri().replace("//", "//localhost", 1)  # the last commit. With extras, pip wants a host.
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
QUESTION = "What is the capital of France?"


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.run(sys.executable, "-m", "venv", "env")

    def run(self, *command, **options):
        settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=self.folder, env=settings, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        assert "without its CPU kernels" not in done.stderr
        return done.stdout

    def install(self, *arguments):
        return self.run("env/bin/pip", "install", "--no-compile", *arguments)

    def twostroke(self, *arguments, **options):
        return self.run("env/bin/twostroke", *arguments, **options)

    def packages(self):
        return {each["name"].lower() for each in json.loads(self.run("env/bin/pip", "list", "--format=json"))}


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path)  # one with torch takes gigabytes


def lowest(requirements):
    """Each one that states a least version, pinned to it."""
    return [f"{found[1]}=={found[2]}" for each in requirements if (found := re.match(r"([\w-]+)>=([\d.]+)", each))]


def assert_does_the_main_job(environment, decoder, encoder):
    arguments = "--max-new-tokens", "12"
    with twostroke.load(decoder) as model:
        expected = model.generate("The tide", max_new_tokens=12).text
    assert environment.twostroke("generate", decoder, "The tide", *arguments) == f"The tide{expected}\n"
    assert "Paris" in environment.twostroke("chat", decoder, *arguments, input=QUESTION)
    (result,) = json.loads(
        environment.twostroke("generate", decoder, "{", "--json", "--json-schema", json.dumps(SCHEMA))
    )
    assert list(json.loads(result["text"])) == ["ok"]
    vectors = json.loads(environment.twostroke("embed", encoder, QUESTION))
    np.testing.assert_allclose(vectors, twostroke.load(encoder).embed([QUESTION]), atol=1e-5)
    assert "PASSED" in environment.twostroke("parity", encoder)
    assert re.search("fast CPU kernels +yes", environment.twostroke("doctor"))


def test_every_dependency_is_bounded_below_its_next_breaking_version():
    requirements = [*PROJECT["dependencies"], *EXTRAS["export"], *EXTRAS["serve"], *EXTRAS["gpu"], *EXTRAS["nvcc"]]
    assert not [each for each in requirements if not re.search(r">=.*,<|==", each)]


def assert_serves(environment, decoder):
    assert not {"torch", "transformers"} & environment.packages()
    python = environment.folder / "env/bin/python"
    with command(environment.folder / "log", decoder, python=python) as server:
        messages = [{"role": "user", "content": QUESTION}]
        answer = server.client.chat.completions.create(model=decoder.name, messages=messages, temperature=0)
    assert "Paris" in answer.choices[0].message.content


def test_the_wheel_runs_bundles_without_torch(environment, exported):
    environment.run(sys.executable, "-m", "build", "--outdir", ".", ROOT)
    wheel = next(environment.folder.glob("*.whl"))
    environment.install(wheel)
    assert_does_the_main_job(environment, exported(SMOLLM2), exported(MINILM))
    environment.install(f"{wheel}[serve]")
    assert_serves(environment, exported(SMOLLM2))


@pytest.mark.full
def test_the_lowest_versions_run_bundles(environment, exported):
    environment.install(f"twostroke[serve] @ {GIT}", *lowest([*PROJECT["dependencies"], *EXTRAS["serve"]]))
    assert_does_the_main_job(environment, exported(SMOLLM2), exported(MINILM))
    assert_serves(environment, exported(SMOLLM2))


@pytest.mark.full
@pytest.mark.parametrize("versions", ["newest", "lowest"])
def test_the_export_extra_exports_real_checkpoints(environment, versions):
    # transformers asks for more than our own least tokenizers.
    pins = [each for each in lowest([*PROJECT["dependencies"], *EXTRAS["export"]]) if "tokenizers" not in each]
    environment.install(f"twostroke[export] @ {GIT}", *(pins if versions == "lowest" else []))
    for source, name in (SMOLLM2, "decoder"), (MINILM, "encoder"):
        environment.twostroke("export", source, "-o", name, "--target", "cpu")
    assert_does_the_main_job(environment, environment.folder / "decoder", environment.folder / "encoder")
    if versions == "newest":
        environment.twostroke("export", GPT2, "--target", "tensorrt")
        assert environment.twostroke("generate", "bundles/gpt2", "The tide", "--backend", "onnxruntime").strip()


@pytest.mark.full
def test_the_nvcc_extra_installs_and_leaves_the_cpu_working(environment, exported):
    environment.install(f"twostroke[nvcc] @ {GIT}")
    assert "nvidia-cuda-nvcc" in environment.packages()
    assert_does_the_main_job(environment, exported(SMOLLM2), exported(MINILM))


@pytest.mark.full
def test_the_extras_that_compile_from_source_resolve(environment):
    """pycuda needs a whole CUDA toolkit to build, and llama.cpp many minutes."""
    plan = environment.install("--dry-run", f"twostroke[gpu,dev,bench] @ {GIT}").rpartition("Would install")[2]
    assert all(name in plan for name in ("pycuda", "pytest", "ctranslate2"))
