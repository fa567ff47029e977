"""Builds twostroke-generate with TensorRT, and holds its tokens on real engines to Python's on the CPU."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import twostroke
from benchmarks.gpu.bundles import OTHER_LAYERS, small_model, tensorrt_version
from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Case, Machine, NotRunError
from benchmarks.gpu.runner import ROOT

DEPENDENCIES = "build/cpp-dependencies/complete"
PROMPTS = [[5], list(range(10, 17)), list(range(20, 90))]
LENGTHS = {"max_new_tokens": 16, "min_new_tokens": 16}
SAMPLED = {"seed": 1, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3}


def cpp_program(machine: Machine) -> Iterator[Case]:
    if not os.environ.get("TENSORRT_ROOT"):
        raise NotRunError("TENSORRT_ROOT is not set")
    print(tensorrt_version(), machine.gpu.name)
    if not (ROOT / DEPENDENCIES).exists():
        raise NotRunError("the C++ dependencies are not here. Run make cpp once, with a network.")
    yield "make cpp", _build
    folders = [_loaded_tensorrt().parent, os.environ.get("LD_LIBRARY_PATH")]
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, filter(None, folders)))}
    for model_type in "llama", *OTHER_LAYERS:
        check = partial(check_tokens, ROOT / "build/cpp/twostroke-generate", environment, model_type, machine.gpu.sm)
        yield f"the load's check, and greedy and seeded tokens, of a small {model_type}", check


def check_tokens(program: Path, environment: Mapping[str, str], model_type: str, sm: int) -> None:
    """In fp32, where rounding hardly ever changes a token."""
    from twostroke.export import export_model

    with tempfile.TemporaryDirectory() as folder:
        bundle = export_model(small_model(model_type), Path(folder, "bundle"), "tensorrt", dtype="fp32")
        engines = twostroke.build(bundle, Path(folder, "engines"), max_batch=4, sm=sm)
        prompts = [" ".join(map(str, prompt)) for prompt in PROMPTS]
        with twostroke.load(bundle, "onnxruntime", device="cpu") as model:
            for do_sample, options in (False, LENGTHS), (True, LENGTHS | SAMPLED):
                command = [program, bundle, *prompts, "--engines", engines, "--token-ids", "--json"]
                command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
                command += ["--do-sample"] if do_sample else []
                run = subprocess.run(command, env=environment, capture_output=True, text=True)
                require(run.returncode == 0 and "CUDA graph" not in run.stderr, run.stderr.strip())
                found = [row["token_ids"] for row in json.loads(run.stdout)]
                expected = [list(each.token_ids) for each in model.generate(PROMPTS, do_sample=do_sample, **options)]
                require(found == expected, f"C++ gave {found}, and Python {expected}")


def _build() -> None:
    run = subprocess.run(["make", "--old-file", DEPENDENCIES, "cpp"], cwd=ROOT)
    require(run.returncode == 0, "it does not build")


def _loaded_tensorrt() -> Path:
    """The library that builds the engines, which may be a wheel's."""
    return Path(re.findall(r"/.*/lib(?:nvinfer|tensorrt_rtx)\.so", Path("/proc/self/maps").read_text())[0])
