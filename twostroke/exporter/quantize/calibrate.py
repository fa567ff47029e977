"""What quantization needs from the torch model: each layer's inputs, how much its outputs matter, and a yardstick."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from twostroke.exporter.eager import computing_in_fp32
from twostroke.exporter.graphs import Job
from twostroke.exporter.loading.kinds import readable_tokens, takes
from twostroke.exporter.pace import blocks_of
from twostroke.exporter.positions import add_offset
from twostroke.exporter.quantize.blocks import multiply_in_bf16, run_by_blocks
from twostroke.exporter.quantize.device import CPU, Devices
from twostroke.exporter.quantize.recorder import Recorder
from twostroke.exporter.quantize.samples import Reach, Sample, choose_samples
from twostroke.exporter.quantize.scratch import Scratch, StoredRows, to_torch

_LOGITS_EVERY = 4  # tokens while calibrating, or more if the vocabulary is large
_MOST_LOGITS = 2**25  # in memory at one time


@dataclass(frozen=True)
class Calibration:
    """The large parts are on disk."""

    inputs: dict[str, StoredRows]  # by module: [tokens, width] in bf16
    routes: dict[str, torch.Tensor]  # by bank of experts: [tokens, k], the chosen ones
    weights: dict[str, torch.Tensor]  # by module: each output's mean squared gradient. Empty unless asked for.
    held_out: list[Sample]
    own_tokens: int  # see Samples
    answers: list[StoredRows]  # torch's logits for those, or an encoder's last hidden states

    def read_inputs(self, module: str) -> torch.Tensor:
        return to_torch(self.inputs[module][:])


def calibrate(
    model: PreTrainedModel, tokenizer: Tokenizer | None, text: str | None, reach: Reach, with_gradients: bool, job: Job
) -> Calibration:
    samples = choose_samples(tokenizer, text, readable_tokens(model), reach.positions)
    # A decoder's long sequence holds its short ones. An encoder's tokens differ with the length of the whole.
    seen = samples.seen if model.can_generate() else samples.seen + samples.short
    title = "calibrating" if tokenizer else "calibrating on random tokens, for want of a tokenizer"
    passes = 3 if with_gradients else 1  # a backward pass takes about as long as two forward ones
    work = sum(len(sample.ids) for sample in samples.held_out) + passes * sum(len(sample.ids) for sample in seen)

    def run(device: torch.device) -> Calibration:
        with computing_in_fp32(model) as twin, job.progress.stage(title, work) as advance:
            add_offset(twin, reach.offset)
            runner = _Runner(twin, device, Scratch(job.folder), advance)
            answers = [runner.yardstick(sample) for sample in samples.held_out]
            if device == CPU:
                multiply_in_bf16(blocks_of(twin))
            counted = sum(runner.record(sample, with_gradients) for sample in seen)
        recorder = runner.recorder
        return Calibration(
            inputs={name: StoredRows(pieces) for name, pieces in recorder.inputs.items()},
            routes={name: torch.cat(pieces) for name, pieces in recorder.routes.items()},
            weights={name: total / counted for name, total in recorder.squared_gradients.items()},
            held_out=samples.held_out,
            own_tokens=samples.own_tokens,
            answers=answers,
        )

    return Devices(job.progress).run(run)


class _Runner:
    """Runs samples through a model that it may change. It reports its progress in tokens of a forward pass."""

    def __init__(
        self, model: PreTrainedModel, device: torch.device, scratch: Scratch, advance: Callable[[float], object]
    ) -> None:
        self.recorder = Recorder(model, scratch)
        self._model = model
        self._scratch = scratch
        self._advance = advance
        self._shares: list[float] = []  # of this pass's work, for each block that has yet to run
        self._generator = torch.Generator().manual_seed(0)
        self._head: Any = model.get_output_embeddings() if model.can_generate() else None
        self._most_rows = max(_MOST_LOGITS // readable_tokens(model), 1)
        self._blocks = blocks_of(model)
        run_by_blocks(self._blocks, device, self._count_block)
        model.get_input_embeddings().register_forward_hook(_start_gradients)

    def yardstick(self, sample: Sample) -> StoredRows:
        """The model gives logits for some rows at a time, each through whatever it does after its head."""
        waiting: list[torch.Tensor] = []

        def first_rows(hidden: torch.Tensor) -> torch.Tensor:
            waiting.extend(hidden.split(self._most_rows, dim=-2))
            return waiting.pop(0)

        with self._counting(len(sample.ids)), self._head_reading(first_rows):
            pieces = [self._scratch.put(self._compact(_answer(self._model, sample)))]
        one_token = Sample(sample.ids[:1], sample.positions[:1])
        with self._head_reading(lambda _: waiting.pop(0)):
            while waiting:
                pieces.append(self._scratch.put(self._compact(_answer(self._model, one_token))))
        return StoredRows(pieces)

    def record(self, sample: Sample, with_gradients: bool) -> int:
        """Returns how many rows the model answered with. The head's whole input is recorded, but only some is used."""
        tokens = len(sample.ids)
        every = max(_LOGITS_EVERY, ceil(tokens / self._most_rows))
        with (
            torch.set_grad_enabled(with_gradients),
            self.recorder.recording(),
            self._counting(tokens),
            self._head_reading(lambda hidden: hidden[..., every - 1 :: every, :]),
        ):
            answer = _answer(self._model, sample)
        if with_gradients:
            direction = _direction(answer.detach(), self._model.can_generate(), self._generator)
            with self._counting(2 * tokens):
                answer.backward(direction)
        return len(answer)

    def _compact(self, answer: torch.Tensor) -> np.ndarray:
        """Logits are kept in 16 bits. With each row's largest at 0, that moves KL by about 1e-6."""
        if self._model.can_generate():
            answer = answer.sub_(answer.amax(-1, keepdim=True)).half()
        return answer.numpy()

    @contextmanager
    def _head_reading(self, choose: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Meanwhile a decoder's head reads what `choose` makes of its [1, tokens, width] input."""
        if self._head is None:
            yield
            return
        forward = self._head.forward
        self._head.forward = lambda hidden: forward(choose(hidden))
        yield
        self._head.forward = forward

    @contextmanager
    def _counting(self, work: float) -> Iterator[None]:
        steps = len(self._blocks) + 1
        self._shares = [work / steps] * steps
        yield
        self._advance(sum(self._shares))
        self._shares = []

    def _count_block(self) -> None:
        if self._shares:
            self._advance(self._shares.pop())


def _start_gradients(_embedding: object, _ids: object, rows: torch.Tensor) -> torch.Tensor:
    """No weight needs a gradient. The sum is for a model that changes the rows in place, which a leaf forbids."""
    return rows.requires_grad_() + 0 if torch.is_grad_enabled() else rows


def _direction(answer: torch.Tensor, is_logits: bool, generator: torch.Generator) -> torch.Tensor:
    """A random one whose square averages to the loss's curvature: KL's, or an encoder's squared relative error's."""
    if not is_logits:
        sizes: torch.Tensor = answer.norm(dim=-1, keepdim=True)
        return torch.randn(answer.shape, generator=generator) / sizes
    direction = answer.softmax(-1)
    direction[range(len(answer)), direction.multinomial(1, generator=generator)[:, 0]] -= 1
    return direction


def _answer(model: PreTrainedModel, sample: Sample) -> torch.Tensor:
    ids = torch.tensor([sample.ids])
    given: dict[str, object] = {"input_ids": ids, "position_ids": torch.tensor(sample.positions)[None]}
    # Without a mask, transformers reads a jump in the positions as the start of another sequence.
    given["attention_mask"] = torch.ones_like(ids)
    runner = model if model.can_generate() else model.base_model
    if model.can_generate() or takes(runner, "use_cache"):
        given["use_cache"] = False  # a layer that runs again for its gradients would add to the cache twice
    result = runner(**given)
    answer: torch.Tensor = result.logits if model.can_generate() else result.last_hidden_state
    return answer[0].float()
