"""Runs an encoder's or a module's graph on onnxruntime."""

from collections.abc import Sequence

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle
from twostroke.bundle.reference import Tensors
from twostroke.cpu_kernels.shipping import ShippedKernels
from twostroke.cpu_kernels.workers import Workers
from twostroke.errors import TwostrokeError
from twostroke.runtime.backends.gpu import Gpu
from twostroke.runtime.backends.onnxruntime.session import failure, open_session, shared_weights


class OnnxRuntimeGraph:
    def __init__(self, bundle: Bundle, threads: int | None, gpu: Gpu | None, kernels: ShippedKernels | None) -> None:
        # A 16-bit encoder that was made for a GPU would otherwise be held in fp32, and may be as large as a decoder.
        is_narrow_stand_in = not gpu and bundle.target.on_gpu and bundle.manifest.dtype != "fp32"
        shared = shared_weights(bundle) if is_narrow_stand_in and bundle.manifest.task == "encoding" else None
        self._session = open_session(bundle, names.MODEL, threads, gpu, shared, kernels)
        self.workers = Workers.of(self._session)

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        if (session := self._session) is None:
            raise TwostrokeError("the model is closed. Load it again.")
        try:
            return dict(zip(outputs, session.run(list(outputs), inputs), strict=True))
        except Exception as error:
            raise failure(error) from error

    def close(self) -> None:
        self._session = None
