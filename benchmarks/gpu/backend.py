"""The whole TensorRT backend under `Model`, against transformers. Only TensorRT itself is a stand-in."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu.devices import require
from benchmarks.gpu.machine import Case, Machine
from benchmarks.gpu.reference import Reference
from benchmarks.gpu.stand_in.bundle import Deployment
from benchmarks.gpu.step_time import Steps, compare_step_times
from twostroke import Model, Result
from twostroke.bundle.manifest import DType
from twostroke.runtime.batch import Limits


class Sizes(NamedTuple):
    config: Mapping[str, Any]
    limits: Limits
    ragged: Sequence[int]  # prompts' lengths: not a power of two of them, and the last of several chunks
    new: int  # tokens. More than a page, and than the steps that a first pool's worth of prompts takes.
    timed: Sequence[Steps]


LLAMA_1B = Sizes(
    config={
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    limits=Limits(max_batch=32, max_length=131_072),
    ragged=(1, 7, 40, 300, 1300),
    new=48,
    timed=(Steps(batch=1, prompt=512, first=8, last=72), Steps(batch=32, prompt=512, first=40, last=104)),
)
SEEDED = {"do_sample": True, "seed": 3, "temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {9: 4.0}}


def whole_backend(
    machine: Machine, sizes: Sizes = LLAMA_1B, dtypes: Sequence[DType] = ("fp32", "fp16", "bf16")
) -> Iterator[Case]:
    """fp32 comes first, since its tolerance leaves a fault the least room."""
    print(f"On {machine.gpu.name}. The stand-in engine fuses nothing, so a real one's steps should be faster.")
    for dtype in dtypes:
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(machine, sizes, dtype, Path(folder))
            checks = {
                "logits of a prompt in chunks": trial.chunked_logits,
                "logits of a ragged batch, stepped and forked": trial.ragged_logits,
                "greedy tokens of a ragged batch, from replayed graphs": trial.greedy_tokens,
                "seeded tokens": partial(trial.sampled_tokens, SEEDED),
                "seeded tokens with penalties": partial(trial.sampled_tokens, SEEDED | PENALTIES),
                "sequences that stop at different steps, on reused prefixes": trial.stopping,
                "guessed tokens": trial.guessed_tokens,
                "the pool grows under live sequences": trial.pool_growth,
            }
            if dtype == dtypes[-1]:
                checks |= {str(steps): partial(trial.step_time, steps) for steps in sizes.timed}
            for name, check in checks.items():
                yield f"{dtype}, {name}", check


class Trial:
    """Each check has a backend of its own."""

    def __init__(self, machine: Machine, sizes: Sizes, dtype: DType, folder: Path) -> None:
        self._machine = machine
        self._sizes = sizes
        self._dtype = dtype
        self._folder = folder

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._sizes.config, self._dtype, self._machine.where)

    @cached_property
    def _deployment(self) -> Deployment:
        return Deployment(self._machine, self._reference.model, self._dtype, self._sizes.limits, self._folder)

    def chunked_logits(self) -> str:
        prompt = self._prompts(self._sizes.ragged)[-1]
        with self._deployment.open() as model:
            return _worst([self._reference.check_logits(prompt, model.forward(prompt))])

    def ragged_logits(self) -> str:
        prompts = self._prompts(self._sizes.ragged)
        with self._deployment.open() as model, model.prefill(prompts) as state:
            rows = [state.logits]
            order = [*reversed(range(len(prompts))), len(prompts) - 1]  # the repeat makes the backend copy a page
            state.reorder(order)
            rows[0] = rows[0][order]
            rows += [state.step(tokens) for tokens in self._prompts([len(order)] * 3)]
            return _worst(list(map(self._reference.check_logits, state.token_ids, np.stack(rows, axis=1))))

    def greedy_tokens(self) -> str:
        engine = self._deployment.decode_engine
        before = engine.enqueues
        with self._deployment.open() as model:
            figures, _ = self._generate(model, self._prompts(self._sizes.ragged))
        enqueues = engine.enqueues - before
        require(enqueues < self._sizes.new - 1, f"the decode engine was enqueued {enqueues} times: no graph replays it")
        return figures

    def sampled_tokens(self, options: dict[str, Any]) -> str:
        with self._deployment.open() as model:
            return self._generate(model, self._prompts(self._sizes.ragged), **options)[0]

    def stopping(self) -> str:
        prompts = self._prompts(self._sizes.ragged)
        with self._deployment.open() as model:
            model.generate(prompts, max_new_tokens=1)  # so that the next two calls start alike, and round alike
            unstopped = model.generate(prompts, max_new_tokens=2 * len(prompts))
            ends = [result.token_ids[2 * row] for row, result in enumerate(unstopped)]
            figures, results = self._generate(model, prompts, eos_token_id=ends[1:])
        require(any(result.finish_reason == "stop" for result in results), "no sequence met its end token")
        require(results[-1].usage.cached_tokens, "no prefix was reused")
        return figures

    def guessed_tokens(self) -> str:
        """Held to three tokens, a random model often agrees with a guess from the prompt."""
        prompts = [[token % 3 for token in prompt] for prompt in self._prompts(self._sizes.ragged)]
        bias = dict.fromkeys(range(3), 30.0)
        with self._deployment.open() as model:
            return self._generate(model, prompts, prompt_lookup_num_tokens=4, logit_bias=bias)[0]

    def pool_growth(self) -> str:
        """The prompts fit, and their answers do not, so the tensors move after graphs have been captured."""
        with self._deployment.open() as model:
            backend = self._deployment.backend
            before = backend.pools.pages.size
            length = (before - 1) // 4 * backend.capacity.page_size - self._sizes.new // 2
            figures, _ = self._generate(model, self._prompts([length] * 4))
            require(backend.pools.pages.size > before, "the pool did not have to grow")
            return f"from {before} pages to {backend.pools.pages.size}; {figures}"

    def step_time(self, steps: Steps) -> str:
        with self._deployment.open() as model:
            return compare_step_times(model, self._reference.model, steps)

    def _prompts(self, lengths: Sequence[int]) -> list[list[int]]:
        random = np.random.default_rng(0)
        return [random.integers(self._sizes.config["vocab_size"], size=length).tolist() for length in lengths]

    def _generate(self, model: Model, prompts: list[list[int]], **options: Any) -> tuple[str, list[Result]]:
        options["max_new_tokens"] = self._sizes.new
        results = model.generate(prompts, **options)
        answers = [result.token_ids for result in results]
        equal = sum(map(partial(self._reference.check_tokens, options=options), prompts, answers))
        return f"{equal} of {sum(map(len, answers))} tokens equal transformers', and any others are near ties", results


def _worst(shares: list[float]) -> str:
    return f"the worst error is {max(shares):.2f} of the tolerance"
