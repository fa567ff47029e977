"""Opens one of a bundle's graphs."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, damaged
from twostroke.errors import TwostrokeError, UnavailableError, summary
from twostroke.runtime.backends.gpu import OUT_OF_MEMORY, Gpu
from twostroke.runtime.backends.onnxruntime.kernels.library import with_kernels

if TYPE_CHECKING:
    import onnx_ir as ir

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"  # for a graph that is given as bytes
_HEAVY = {"MatMul", "Gemm", "GroupQueryAttention", "MoE", "QMoE", "MatMulNBits", "MultiHeadAttention"}


def check_cuda_provider() -> None:
    if CUDA not in ort.get_available_providers():
        raise UnavailableError(
            "onnxruntime has no CUDA provider. Replace it: pip uninstall onnxruntime; pip install onnxruntime-gpu."
        )


def open_session(
    bundle: Bundle, file: str, threads: int | None, gpu: Gpu | None, mapped: NDArray[np.uint8] | None = None
) -> ort.InferenceSession:
    """With `mapped`, the session reads the weights from that mapping of their file, and runs the file as it is."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.enable_mem_pattern = False  # it would keep a plan and a buffer for each shape ever seen
    settings, disabled = [], set()
    narrow = not gpu and bundle.manifest.target != "cpu" and bundle.manifest.dtype != "fp32"
    if mapped is not None:
        options.add_external_initializers_from_files_in_memory([names.WEIGHTS], [mapped], [mapped.nbytes])
        settings += ["use_external_initializer_file_buffers_directly", "disable_prepacking"]
        settings += ["force_spinning_stop"]  # another session needs the cores
        if bundle.manifest.dtype != "fp32":
            disabled = {"ConstantFolding"}  # it would give each session an fp32 copy of the weights
    providers: list[object] = [CPU]
    if gpu:
        ort.preload_dlls()
        providers = [(CUDA, {"device_id": gpu.index, "use_tf32": 0})]
        settings += ["record_ep_graph_assignment_info"]
    for name in settings:
        options.add_session_config_entry(f"session.{name}", "1")

    path = bundle.path / file
    try:
        model = None
        if narrow:
            model = _serialized(_widened(path))
        elif bundle.manifest.target == "cpu" and bundle.manifest.task != "module" and mapped is None:
            model = with_kernels(path, options)
        if model and mapped is None:
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(bundle.path))
        session = ort.InferenceSession(
            model or str(path), options, providers, disabled_optimizers=disabled, enable_fallback=False
        )
    except Exception as error:  # onnxruntime's and protobuf's errors share no narrower base
        if gpu:
            raise failure(error) from error
        raise damaged(path, summary(error)) from error
    if gpu:
        _check_runs_on_the_gpu(session)
    return session


def open_tapped(bundle: Bundle, file: str) -> tuple[ort.InferenceSession, dict[str, dict[str, str]]]:
    """A session on the CPU that gives every tensor, and the metadata of the node that makes each."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, usable_cores()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry(_WEIGHTS_FOLDER, str(bundle.path))
    options.add_session_config_entry("session.disable_prepacking", "1")
    model, modules = _widened(bundle.path / file), {}
    of_weights = set(model.graph.initializers.values())
    for node in model.graph:
        if all(each in of_weights for each in node.inputs):
            of_weights.update(node.outputs)
        for value in node.outputs:
            if value not in of_weights and (value.dtype is None or value.dtype.name == "FLOAT") and value.name:
                modules[value.name] = node.metadata_props
                model.graph.outputs.extend([] if value.is_graph_output() else [value])
    return ort.InferenceSession(_serialized(model), options, [CPU]), modules


def failure(error: Exception) -> TwostrokeError:
    if "cuda" in str(error).lower() and ("out of memory" in str(error) or "Failed to allocate" in str(error)):
        return TwostrokeError(OUT_OF_MEMORY)
    return TwostrokeError(f"onnxruntime could not run the graph: {summary(error)}.")


def _check_runs_on_the_gpu(session: ort.InferenceSession) -> None:
    """onnxruntime moves to the CPU whatever its CUDA provider cannot run, and the whole graph if that cannot start."""
    if CUDA not in session.get_providers():
        raise UnavailableError("onnxruntime's CUDA provider did not start. Install the CUDA and cuDNN that it needs.")
    for part in session.get_provider_graph_assignment_info():
        if part.ep_name != CUDA and (heavy := _HEAVY.intersection(node.op_type for node in part.get_nodes())):
            raise TwostrokeError(f"onnxruntime would run {min(heavy)} on the CPU. Export the model for tensorrt.")


def _widened(file: Path) -> "ir.Model":
    """The graph in fp32, which is all that the CPU has kernels for."""
    import onnx_ir as ir  # slow to import, and most loads do without it

    from twostroke.bundle.widen import widen

    widen(model := ir.load(file))
    return model


def _serialized(model: "ir.Model") -> bytes:
    import onnx_ir as ir

    return bytes(ir.to_proto(model).SerializeToString())


def usable_cores() -> int:
    """Physical cores, within the process's affinity mask and its container's CPU quota."""
    import joblib

    return int(joblib.cpu_count(only_physical_cores=True))
