"""Times a decode step, beside transformers'."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from twostroke import Model


class Steps(NamedTuple):
    """The time of `last` new tokens less that of `first`, which leaves the prompts out."""

    batch: int
    prompt: int
    first: int  # enough for every prompt's last chunk to have run
    last: int

    def __str__(self) -> str:
        return f"the time of a step, for {self.batch} prompts of {self.prompt}"


def without_cudnn() -> AbstractContextManager[object]:
    """cuDNN's attention plans again for every length, which would count against transformers."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def compare_step_times(ours: "Model", theirs: "PreTrainedModel", steps: Steps) -> str:
    import torch

    prompts = torch.randint(theirs.config.vocab_size, (steps.batch, steps.prompt))
    inputs = {"input_ids": prompts.to(theirs.device), "attention_mask": torch.ones_like(prompts, device=theirs.device)}

    def milliseconds(generate: Callable[..., object]) -> float:
        seconds = []
        for count in steps.last, steps.first, steps.last:  # the first run warms up
            start = time.perf_counter()
            generate(max_new_tokens=count, min_new_tokens=count)
            seconds.append(time.perf_counter() - start)
        return 1000 * (seconds[2] - seconds[1]) / (steps.last - steps.first)

    own = milliseconds(lambda **options: ours.generate(prompts.tolist(), **options))
    print(f"    ours {own:.2f} ms")  # in case transformers fails
    with without_cudnn():
        other = milliseconds(lambda **options: theirs.generate(**inputs, pad_token_id=0, **options).tolist())
    return f"ours {own:.2f} ms, transformers {other:.2f} ms"
