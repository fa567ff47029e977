"""A random GPT-2 in fp16 from export to generation, where the machine has onnxruntime-gpu or TensorRT."""

import tempfile
import tomllib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

import twostroke
from benchmarks.gpu.machine import Case, Machine, NotRunError
from benchmarks.gpu.step_time import Steps, compare_step_times
from twostroke.bundle.targets import TargetName
from twostroke.errors import UnavailableError

if TYPE_CHECKING:
    from transformers import GPT2Config

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
STEPS = Steps(batch=4, prompt=512, first=16, last=144)


def cuda_bundle(machine: Machine, config: "GPT2Config | None" = None, steps: Steps = STEPS) -> Iterator[Case]:
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise NotRunError(f"onnxruntime {onnxruntime.__version__} has no CUDA provider")
    _require_minimum("onnxruntime", onnxruntime.__version__)
    yield from _end_to_end(machine, "cuda", [None], config, steps)


def tensorrt_bundle(machine: Machine, config: "GPT2Config | None" = None, steps: Steps = STEPS) -> Iterator[Case]:
    from twostroke.runtime.backends.tensorrt.library import load_tensorrt

    try:
        print(load_tensorrt().version)
    except UnavailableError as error:
        raise NotRunError(str(error)) from error
    yield from _end_to_end(machine, "tensorrt", ["plugin", "native"], config, steps)


def _require_minimum(package: str, version: str) -> None:
    for requirement in map(Requirement, PROJECT["dependencies"]):
        if requirement.name == package and not requirement.specifier.contains(version, prereleases=True):
            raise NotRunError(f"twostroke needs {requirement}, and this is {version}")


def _end_to_end(
    machine: Machine, target: TargetName, attentions: list[str | None], config: "GPT2Config | None", steps: Steps
) -> Iterator[Case]:
    print(machine.gpu.name)
    from transformers import GPT2Config, GPT2LMHeadModel

    from twostroke.export import export_model

    model = GPT2LMHeadModel(config or GPT2Config()).eval()
    with tempfile.TemporaryDirectory() as folder:

        @cache
        def bundle() -> Path:
            return export_model(model, Path(folder, "bundle"), target, dtype="fp16")

        def run(attention: str | None) -> str:
            """The first build or load includes parity against torch, and raises if that fails."""
            engines = None
            if attention:
                engines = twostroke.build(bundle(), Path(folder, attention), attention=attention, max_batch=steps.batch)
            with twostroke.load(bundle(), engines=engines, max_batch=steps.batch, prefix_reuse=False) as loaded:
                return compare_step_times(loaded, model.to(machine.where, machine.torch.float16), steps)

        for attention in attentions:
            yield f"export, parity and {steps}, with {attention or 'its own'} attention", partial(run, attention)
