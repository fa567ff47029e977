"""Polygraphy runners for both sides. An iteration is one step of a trial."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from twostroke.bundle.reference import Tensors

Side = Callable[[], AbstractContextManager[Callable[[int], Tensors]]]  # opens what gives each step's outputs, in turn


def feed(step: int) -> Tensors:
    return {"step": np.array([step], np.int64)}


class StepRunner(BaseRunner):  # type: ignore[misc]
    def __init__(self, name: str, side: Side, on_step: Callable[[int], object] = lambda step: None) -> None:
        super().__init__(name=name)
        self._side = side
        self._on_step = on_step
        self._stack = ExitStack()

    def activate_impl(self) -> None:
        self._outputs = self._stack.enter_context(self._side())

    def get_input_metadata_impl(self) -> Any:
        return TensorMetadata().add("step", np.dtype(np.int64), (1,))

    def infer_impl(self, feed_dict: Tensors) -> Tensors:
        step = int(feed_dict["step"][0])
        start = time.perf_counter()
        outputs = self._outputs(step)
        self.inference_time = time.perf_counter() - start
        self._on_step(step)
        return outputs

    def deactivate_impl(self) -> None:
        self._stack.close()
