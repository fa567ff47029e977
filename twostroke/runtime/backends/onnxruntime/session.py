"""Opens one of a bundle's graphs."""

import ctypes
import errno
import mmap
import os
import weakref
from typing import TYPE_CHECKING

import onnxruntime as ort

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, EncoderManifest, Manifest, damaged
from twostroke.bundle.targets import ON_THE_HOST
from twostroke.cpu_kernels.library import with_kernels
from twostroke.cpu_kernels.loading import configure, register
from twostroke.cpu_kernels.shipping import ShippedKernels, can_use_kernels
from twostroke.errors import TwostrokeError, UnavailableError, summary
from twostroke.runtime.backends.gpu import OUT_OF_MEMORY, Gpu
from twostroke.runtime.backends.onnxruntime import weights
from twostroke.runtime.backends.onnxruntime.install import CUDA
from twostroke.runtime.cores import usable_cores

if TYPE_CHECKING:
    import onnx_ir as ir

CPU = "CPUExecutionProvider"
_HEAVY = {"MatMul", "Gemm", "GroupQueryAttention", "MoE", "QMoE", "MatMulNBits", "MultiHeadAttention"}
_FLASH_ATTENTION, _EFFICIENT_ATTENTION, _UNFUSED_ATTENTION = 1, 2, 16  # the CUDA provider's flags
_SESSIONS: "weakref.WeakSet[ort.InferenceSession]" = weakref.WeakSet()
_NO_MEMORY = "there is no memory left for the weights. Free some, or export the model with --quantize."


def shared_weights(bundle: Bundle) -> mmap.mmap | None:
    """One copy for several sessions. None if there are no weights."""
    try:
        return weights.read_weights(bundle.file(names.WEIGHTS))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise TwostrokeError(_NO_MEMORY) from error
        raise damaged(bundle.path / names.WEIGHTS, summary(error)) from error


def open_session(
    bundle: Bundle,
    file: str,
    threads: int | None,
    gpu: Gpu | None,
    shared: mmap.mmap | None = None,
    kernels: ShippedKernels | None = None,
) -> ort.InferenceSession:
    """With `shared`, the session runs the graph as it is, on that copy of the weights, and without `kernels`."""
    manifest = bundle.manifest
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or usable_cores()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.enable_mem_pattern = False  # it would keep a plan and a buffer for each shape ever seen
    settings, disabled = [], set()
    if shared:
        settings += ["force_spinning_stop"]  # another session needs the cores
        disabled = {"ConstantFolding"}  # it would give each session an fp32 copy of the 16-bit weights
    providers: list[object] = [CPU]
    if gpu:
        ort.preload_dlls()
        providers = [(CUDA, _cuda_options(manifest, gpu))]
        settings += ["record_ep_graph_assignment_info"]
        options.add_session_config_entry("session.layer_assignment_settings", f"cpu(={ON_THE_HOST})")
    for name in settings:
        options.add_session_config_entry(f"session.{name}", "1")

    start = _starter(options, providers, disabled)
    try:
        if shared:
            graph = _widened_piecewise(bundle, file, options)
            if not _pays_to_pack(bundle, file, graph):
                options.add_session_config_entry("session.disable_prepacking", "1")
            model = _serialized(graph)
        elif not gpu and bundle.target.on_gpu and manifest.dtype != "fp32":
            model = _serialized(_widened(bundle, file))
        else:
            model = bundle.file(file).read_bytes()
        if kernels and not shared:
            register(options, kernels.library)
            configure(options, bundle.file(names.WEIGHTS))
            model = kernels.graph
        elif can_use_kernels(bundle) and not shared:
            model = with_kernels(model, bundle.file(names.WEIGHTS), options) or model
        if shared:
            session = weights.start_sharing(model, shared, options, start)
        elif gpu:
            session = weights.start_copying(model, bundle.file(names.WEIGHTS), options, start)
        else:
            session = weights.start_packing(model, bundle.file(names.WEIGHTS), options, start)
    except MemoryError as error:
        raise TwostrokeError(_NO_MEMORY) from error
    except Exception as error:  # onnxruntime's and protobuf's errors share no narrower base
        if gpu:
            raise failure(error) from error
        raise damaged(bundle.path / file, summary(error)) from error
    if gpu:
        _check_runs_on_the_gpu(session)
    return session


def open_tapped(bundle: Bundle, file: str) -> tuple[ort.InferenceSession, dict[str, dict[str, str]]]:
    """A session on the CPU that gives every tensor, and the metadata of the node that makes each."""
    from twostroke.bundle.piecewise import widen_when_read

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, usable_cores()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    model, modules = _widened(bundle, file), {}
    widen_when_read(model.graph)
    of_weights = set(model.graph.initializers.values())
    for node in model.graph:
        if all(each in of_weights for each in node.inputs):
            of_weights.update(node.outputs)
        for value in node.outputs:
            if value not in of_weights and (value.dtype is None or value.dtype.name == "FLOAT") and value.name:
                modules[value.name] = node.metadata_props
                model.graph.outputs.extend([] if value.is_graph_output() else [value])
    start = _starter(options, [CPU], set())
    return weights.start_sharing(_serialized(model), shared_weights(bundle), options, start), modules


def _pays_to_pack(bundle: Bundle, file: str, model: "ir.Model") -> bool:
    """An unpacked quantized matrix is dequantized at every step, and most steps decode. Two copies of it are small."""
    is_quantized = any(node.op_type == "MatMulNBits" for node in model.graph)
    return is_quantized and file == names.DECODE and bundle.manifest.dtype == "fp32" and not bundle.target.on_gpu


def _cuda_options(manifest: Manifest, gpu: Gpu) -> dict[str, int]:
    options = {"device_id": gpu.index, "use_tf32": 0}
    if isinstance(manifest, EncoderManifest):  # MultiHeadAttention would otherwise choose kernels that sum in fp16
        options["sdpa_kernel"] = _FLASH_ATTENTION | _EFFICIENT_ATTENTION | _UNFUSED_ATTENTION
    return options


def _starter(options: ort.SessionOptions, providers: list[object], disabled: set[str]) -> weights.Start:
    def start(model: bytes) -> ort.InferenceSession:
        session = ort.InferenceSession(model, options, providers, disabled_optimizers=disabled, enable_fallback=False)
        _SESSIONS.add(session)
        return session

    return start


def _keep_sessions_for_ever() -> None:
    """Freeing one waits for its threads, and a forked child has none of them."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


os.register_at_fork(after_in_child=_keep_sessions_for_ever)


def failure(error: Exception) -> TwostrokeError:
    if "cuda" in str(error).lower() and ("out of memory" in str(error) or "Failed to allocate" in str(error)):
        return TwostrokeError(OUT_OF_MEMORY)
    # The provider starts without cuDNN, and most nodes run.
    if "cuDNN is unavailable" in str(error) or "RequireCudnnHandle" in str(error):
        return UnavailableError("this graph needs cuDNN 9, and onnxruntime cannot load it. Install it for your CUDA.")
    return TwostrokeError(f"onnxruntime could not run the graph: {summary(error)}.")


def _check_runs_on_the_gpu(session: ort.InferenceSession) -> None:
    """onnxruntime moves to the CPU whatever its CUDA provider cannot run, and the whole graph if that cannot start."""
    if CUDA not in session.get_providers():
        raise UnavailableError("onnxruntime's CUDA provider did not start. Install the CUDA and cuDNN that it needs.")
    for part in session.get_provider_graph_assignment_info():
        if part.ep_name != CUDA and (heavy := _HEAVY.intersection(node.op_type for node in part.get_nodes())):
            raise TwostrokeError(f"onnxruntime would run {min(heavy)} on the CPU. Export the model for tensorrt.")


def _widened(bundle: Bundle, file: str) -> "ir.Model":
    """The graph in fp32, which is all that the CPU has kernels for."""
    import onnx_ir as ir  # slow to import, and most loads do without it

    from twostroke.bundle.widen import widen

    model = ir.load(bundle.file(file), format="protobuf")
    if bundle.target.on_gpu:  # export has widened a CPU's graph already
        widen(model)
    return model


def _widened_piecewise(bundle: Bundle, file: str, options: ort.SessionOptions) -> "ir.Model":
    from twostroke.bundle.piecewise import widen_piecewise

    model = _widened(bundle, file)
    widen_piecewise(model)
    # The chosen experts take another size at each step, and an arena would keep a block of each size.
    options.enable_cpu_mem_arena = not any(node.op_type == "MoE" for node in model.graph)
    return model


def _serialized(model: "ir.Model") -> bytes:
    import onnx_ir as ir

    return bytes(ir.to_proto(model).SerializeToString())
