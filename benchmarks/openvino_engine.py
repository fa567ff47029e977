"""OpenVINO GenAI's continuous batching, which its LLMPipeline runs too. As a program, this compresses a model."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import THREADS, TOP_K, TOP_P, Engine
from benchmarks.store import converted, downloaded

_NNCF = ("nncf==3.4.0", "pydot==4.0.1", "tabulate==0.10.0")
# Its converter needs an older transformers than ours.
_OPTIMUM = (
    *("optimum-intel==2.4.0", "optimum==2.3.1", "transformers==5.15.1", "tokenizers==0.22.2"),
    *("huggingface-hub==1.33.0", "httpx==0.28.1", "httpcore==1.0.9", *_NNCF),
)
_MOST_TOKENS = 8192  # in one step, so that no prompt is cut into pieces


class OpenVino(Engine):
    precisions = ("fp32", "int8", "int4")

    @staticmethod
    def convert(model: str, precision: str, stored: str, **properties: str) -> Path:
        def export(out: str) -> list[str]:
            options = ["--task", "text-generation-with-past", "--weight-format", "fp32" if stored == "F32" else "fp16"]
            return ["optimum.commands.optimum_cli", "export", "openvino", "--model", downloaded(model), *options, out]

        exact = converted("openvino-fp32", model, export, _OPTIMUM)
        if precision == "fp32":
            return exact
        return converted(f"openvino-{precision}", model, lambda out: [__name__, out, str(exact), precision], _NNCF)

    def load(self, folder: Path, precision: str, stored: str, **properties: str) -> None:
        import openvino
        import openvino_genai

        self.tensor = openvino.Tensor
        self.genai = openvino_genai
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = _MOST_TOKENS
        scheduler.enable_prefix_caching = False
        threads = {"INFERENCE_NUM_THREADS": THREADS}
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties | threads)

    def generate(
        self, prompts: list[list[int]], count: int, tick: Callable[[], None] = lambda: None, sample: bool = False
    ) -> list[list[int]]:
        options = {"do_sample": True, "top_k": TOP_K, "top_p": TOP_P} if sample else {}
        answers = self._run(prompts, tick, max_new_tokens=count, ignore_eos=True, **options)
        return [answer.generated_ids for answer in answers]

    def logprobs(self, ids: list[int]) -> np.ndarray:
        (answer,) = self._run([ids], lambda: None, max_new_tokens=0, echo=True, logprobs=1)
        return np.array(answer.generated_log_probs[1:])

    def _run(self, prompts: list[list[int]], tick: Callable[[], None], **options: Any) -> list[Any]:
        config = self.genai.GenerationConfig(**options)
        requests = [
            self.pipeline.add_request(row, self.tensor(np.int64([prompt])), config)
            for row, prompt in enumerate(prompts)
        ]
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            tick()
        return [request.read_all()[0] for request in requests]


def _compress(out: str, exact: str, precision: str) -> None:
    """As optimum-cli does with --sym. A matrix that groups of 128 do not divide gets smaller ones."""
    import nncf
    import openvino

    options: dict[str, Any] = {"mode": nncf.CompressWeightsMode.INT8_SYM}
    if precision == "int4":
        fallback = nncf.AdvancedCompressionParameters(group_size_fallback_mode=nncf.GroupSizeFallbackMode.ADJUST)
        options = {"mode": nncf.CompressWeightsMode.INT4_SYM, "group_size": 128, "advanced_parameters": fallback}
    model = nncf.compress_weights(openvino.Core().read_model(Path(exact, "openvino_model.xml")), **options)
    shutil.copytree(exact, out, ignore=shutil.ignore_patterns("openvino_model.*"), dirs_exist_ok=True)
    openvino.save_model(model, Path(out, "openvino_model.xml"), compress_to_fp16=False)


if __name__ == "__main__":
    _compress(*sys.argv[1:])
