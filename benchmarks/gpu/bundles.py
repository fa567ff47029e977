"""Random models in fp16 from export to generation, where the machine has onnxruntime-gpu or TensorRT."""

import tempfile
import tomllib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

import twostroke
from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Case, Machine, NotRunError
from benchmarks.gpu.step_time import Steps, compare_step_times
from twostroke.bundle.targets import TargetName
from twostroke.errors import UnavailableError

if TYPE_CHECKING:
    from transformers import GPT2Config, PreTrainedModel

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
STEPS = Steps(batch=4, prompt=512, first=16, last=144)

SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,  # the default attends almost uniformly, which hides faults
}
# By model type: small models with the kinds of layer that GPT-2 lacks.
OTHER_LAYERS = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    # Every token chooses both experts, so no rounding can flip a route.
    "gpt_oss": {"sliding_window": 24, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def cuda_bundle(machine: Machine, config: "GPT2Config | None" = None, steps: Steps = STEPS) -> Iterator[Case]:
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise NotRunError(f"onnxruntime {onnxruntime.__version__} has no CUDA provider")
    _require_minimum("onnxruntime", onnxruntime.__version__)
    yield from _end_to_end(machine, "cuda", [None], config, steps)


def tensorrt_bundle(machine: Machine, config: "GPT2Config | None" = None, steps: Steps = STEPS) -> Iterator[Case]:
    print(tensorrt_version())
    yield from _end_to_end(machine, "tensorrt", ["plugin", "native"], config, steps)


def tensorrt_version() -> str:
    from twostroke.runtime.backends.tensorrt.library import load_tensorrt

    try:
        return load_tensorrt().version
    except UnavailableError as error:
        raise NotRunError(str(error)) from error


def small_model(model_type: str) -> "PreTrainedModel":
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SMALL, **OTHER_LAYERS.get(model_type, {}))
    return AutoModelForCausalLM.from_config(config).eval()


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
        for model_type in OTHER_LAYERS:
            name = f"export and parity of a small {model_type}"
            yield name, partial(_check_parity, target, model_type, Path(folder, model_type))


def _check_parity(target: TargetName, model_type: str, out: Path) -> str:
    from twostroke.export import export_model
    from twostroke.parity import check

    report = check(export_model(small_model(model_type), out, target, dtype="fp16"))
    require(report.passed, str(report))
    return f"{report.backend}, relative error {report.max_rel_error:.1e}"
