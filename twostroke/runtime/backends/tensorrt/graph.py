"""Runs an encoder's or a module's engine."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle.manifest import Bundle, StatelessManifest
from twostroke.bundle.reference import Tensors
from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime.backends.gpu import Device, Gpu
from twostroke.runtime.backends.tensorrt.execution import Executor
from twostroke.runtime.backends.tensorrt.library import load_tensorrt
from twostroke.runtime.backends.tensorrt.spec import attention_layers
from twostroke.runtime.backends.tensorrt.store import Engines


class TensorRTGraph:
    workers = None

    def __init__(self, bundle: Bundle, engines: Engines, gpu: Gpu) -> None:
        assert isinstance(bundle.manifest, StatelessManifest)
        self._manifest = bundle.manifest
        self._spec = engines.spec
        self._library = load_tensorrt()
        self._lock = threading.Lock()
        self._addresses: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        self._pinned: dict[str, NDArray[np.uint8]] = {}
        self._device = Device(gpu)
        try:
            with self._device.active():
                self._executor = Executor(self._library, self._device, engines)
        except BaseException:
            self._device.close()
            raise

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        shapes = {name: array.shape for name, array in inputs.items()}
        device = self._device
        if misfit := self._spec.misfit(self._manifest, shapes):
            raise RequestError(f"{misfit}. Load the bundle with a larger max_batch or max_length.")
        if attention_layers(self._manifest):
            self._library.use_kernels(device.gpu.sm)
        with self._lock:
            if not device.close.alive:
                raise TwostrokeError("the model is closed. Load it again.")
            with device.active():
                try:
                    for name, array in inputs.items():
                        staged = self._staged(name, array.shape, array.dtype)
                        staged[...] = array
                        device.upload(self._reserve(name, array.nbytes), staged)
                    results = {}
                    for name, shape in self._executor.output_shapes(shapes).items():
                        dtype = np.dtype(self._manifest.outputs[name].dtype)
                        self._reserve(name, math.prod(shape) * dtype.itemsize)
                        if name in outputs:
                            results[name] = self._staged(name, shape, dtype)
                    self._executor.enqueue(None, 0, 0, shapes, self._addresses)
                    for name, staged in results.items():
                        device.download(staged, self._addresses[name])
                finally:
                    device.synchronize()
                return {name: results[name].copy() for name in outputs}

    def close(self) -> None:
        with self._lock:
            self._device.close()

    def _reserve(self, name: str, size: int) -> int:
        if size > self._sizes.get(name, -1):
            old = self._addresses.get(name)
            self._addresses[name] = self._device.allocate(size)
            self._sizes[name] = size
            if old:
                self._device.free(old)
        return self._addresses[name]

    def _staged(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if name not in self._pinned or size > len(self._pinned[name]):
            self._pinned[name] = self._device.pinned(2 * size + 1, np.uint8)
        return self._pinned[name][:size].view(dtype).reshape(shape)
