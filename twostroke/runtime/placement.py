"""Decides which backend runs a bundle, and where. Nothing falls back to the CPU."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, get_args

from twostroke.bundle.manifest import Bundle, EncoderManifest
from twostroke.bundle.packing import is_padded
from twostroke.bundle.targets import BackendName
from twostroke.errors import TwostrokeError, UnavailableError
from twostroke.runtime.backends.gpu import Gpu, find_gpu
from twostroke.runtime.backends.onnxruntime.install import check_cuda_provider, check_onnxruntime
from twostroke.runtime.batch import Backend, Limits
from twostroke.runtime.graph import Graph
from twostroke.runtime.padded import PaddedGraph

if TYPE_CHECKING:
    from collections.abc import Callable

    from twostroke.cpu_kernels.shipping import ShippedKernels
    from twostroke.runtime.backends.tensorrt.store import Engines

BACKENDS = get_args(BackendName)


@dataclass(frozen=True)
class Placement:
    """A bundle on the CPU, on a GPU through onnxruntime, or on a GPU through engines."""

    bundle: Bundle
    gpu: Gpu | None = None
    engines: "Engines | None" = None
    kernels: "ShippedKernels | None" = None  # for the CPU. None: those of the per-user cache, if any.

    @property
    def name(self) -> str:
        if self.kernels:
            return f"onnxruntime with the shipped {self.kernels.instructions} kernels"
        return ("tensorrt" if self.engines else "onnxruntime") + (f" on {self.gpu.name}" if self.gpu else "")

    def open(self, limits: Limits, threads: int | None = None, both_graphs: bool = False) -> Backend:
        if self.engines and self.gpu:
            from twostroke.runtime.backends.tensorrt.backend import TensorRTBackend

            return TensorRTBackend(self.bundle, self.engines, limits, self.gpu)

        from twostroke.runtime.backends.onnxruntime.backend import OnnxRuntimeBackend

        return OnnxRuntimeBackend(
            self.bundle, limits, threads, self.gpu, both_graphs or self._is_stand_in, self.kernels
        )

    def open_graph(self, threads: int | None = None) -> Graph:
        """An encoder's or a module's. An encoder's takes packed tokens, whatever its file takes."""
        graph = self._open_file(threads)
        manifest = self.bundle.manifest
        if isinstance(manifest, EncoderManifest) and is_padded(manifest):
            return PaddedGraph(graph, manifest, self.engines.spec.padded_sequences if self.engines else None)
        return graph

    def _open_file(self, threads: int | None) -> Graph:
        if self.engines and self.gpu:
            from twostroke.runtime.backends.tensorrt.graph import TensorRTGraph

            return TensorRTGraph(self.bundle, self.engines, self.gpu)

        from twostroke.runtime.backends.onnxruntime.graph import OnnxRuntimeGraph

        return OnnxRuntimeGraph(self.bundle, threads, self.gpu, self.kernels)

    def ways_to_open(self, limits: Limits) -> "dict[str, Callable[[], Backend]]":
        """As `load` serves it, and if that leaves decode.onnx out on the CPU, with both graphs too."""
        ways: dict[str, Callable[[], Backend]] = {"as served": partial(self.open, limits)}
        if not self.gpu and not self._is_stand_in:
            ways["both graphs"] = partial(self.open, limits, both_graphs=True)
        return ways

    @property
    def _is_stand_in(self) -> bool:
        """Whether the CPU runs graphs that were made for a GPU."""
        return not self.gpu and self.bundle.target.on_gpu


def choose_device(bundle: Bundle, backend: str | None, device: str | int | None) -> tuple[str, Gpu | None]:
    check_onnxruntime()  # the checker imports it, whatever the backend
    target = bundle.target
    backend = backend or target.backend
    if backend not in BACKENDS:
        raise TwostrokeError(f"there is no backend {backend!r}. Choose {' or '.join(BACKENDS)}.")
    uses_gpu = target.on_gpu and backend == target.backend and device != "cpu"
    if backend == "tensorrt" and not uses_gpu:
        raise TwostrokeError(
            "the tensorrt backend needs a GPU, and a bundle that was exported for the tensorrt target."
        )
    if not uses_gpu:
        if device not in (None, "cpu"):
            raise TwostrokeError(f"onnxruntime runs a {target.name} bundle on the CPU, not on device {device!r}.")
        return backend, None
    try:
        if backend == "onnxruntime":
            check_cuda_provider()
            return backend, find_gpu(device)

        from twostroke.runtime.backends.tensorrt.library import load_tensorrt

        gpu = find_gpu(device)
        load_tensorrt().check_gpu(gpu)
        return backend, gpu
    except UnavailableError as error:
        raise UnavailableError(
            f"this {target.name} bundle was not run: {error} To run it on the CPU instead, slowly, pass "
            '--backend onnxruntime --device cpu (backend="onnxruntime", device="cpu").'
        ) from error
