"""Where calibration and rounding compute: on torch's GPU if there is one, and on the CPU whatever fails there."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from twostroke.errors import summary
from twostroke.host_memory import trim_heap
from twostroke.progress import Progress

T = TypeVar("T")

CPU = torch.device("cpu")


def find_gpu() -> torch.device | None:
    return torch.device("cuda") if torch.cuda.is_available() else None


class Devices:
    def __init__(self, progress: Progress) -> None:
        self._gpu = find_gpu()
        self._progress = progress
        self._has_warned = False

    def run(self, work: Callable[[torch.device], T]) -> T:
        """`work` may be started twice, and must return nothing that is on the GPU."""
        trim_heap()
        with _full_precision():
            if self._gpu is not None:
                try:
                    return work(self._gpu)
                except RuntimeError as error:  # too little memory, or a model whose code ties a tensor to the CPU
                    self._warn(error)
                finally:
                    torch.cuda.empty_cache()
            return work(CPU)

    def _warn(self, error: RuntimeError) -> None:
        if not self._has_warned:
            self._progress.warn(f"a step of quantizing failed on the GPU, so the CPU takes it over ({summary(error)})")
        self._has_warned = True


@contextmanager
def _full_precision() -> Iterator[None]:
    """A caller may have let torch multiply in TF32 or bf16. Their errors would reach the Hessians and the yardstick."""
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv]
    previous = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in zip(settings, previous, strict=True):
            setting.fp32_precision = "none"  # one that was inherited goes on following its parent
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision
