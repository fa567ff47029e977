"""Chooses the backend that runs a bundle."""

from twostroke.bundle.manifest import Bundle
from twostroke.errors import TwostrokeError
from twostroke.runtime.batch import Backend, Limits

BACKENDS = ("onnxruntime", "tensorrt")


def backend_name(bundle: Bundle, name: str | None) -> str:
    if name is None:
        return "tensorrt" if bundle.manifest.target == "tensorrt" else "onnxruntime"
    if name not in BACKENDS:
        raise TwostrokeError(f"there is no backend {name!r}. Choose {' or '.join(BACKENDS)}.")
    return name


def serves_with_one_graph(bundle: Bundle) -> bool:
    """Whether `load` runs every step on prefill.onnx, to hold packed weights once. See docs/architecture.md."""
    return bundle.manifest.target == "cpu"


def open_backend(
    bundle: Bundle,
    name: str | None,
    limits: Limits,
    *,
    threads: int | None = None,
    device: str | int | None = None,
    both_graphs: bool = False,
) -> Backend:
    if backend_name(bundle, name) == "tensorrt":
        raise TwostrokeError(
            "this release has no TensorRT backend. To run the bundle on the CPU, choose the onnxruntime backend: "
            'backend="onnxruntime", or --backend onnxruntime.'
        )
    if device not in (None, "cpu"):
        raise TwostrokeError(f'the onnxruntime backend runs on the CPU, not on device {device!r}. Pass device="cpu".')

    from twostroke.runtime.backends.onnxruntime import OnnxRuntimeBackend

    return OnnxRuntimeBackend(bundle, limits, threads, both_graphs or not serves_with_one_graph(bundle))
