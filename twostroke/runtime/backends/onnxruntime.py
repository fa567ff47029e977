"""Runs a bundle's graphs on onnxruntime's CPU provider, with the cache updated in place."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, damaged
from twostroke.errors import TwostrokeError, summary
from twostroke.runtime.backends.host_cache import DenseCache, PagedCache, Tensor
from twostroke.runtime.batch import Batch, Limits, PageCopy


class OnnxRuntimeBackend:
    """Each session that packs the weights for its matrix kernels holds a private copy of them.

    So either one session packs them and runs every step on prefill.onnx, which is the fast way, or both graphs get a
    session and read the weights unpacked, through one mapping of the file.
    """

    def __init__(self, bundle: Bundle, limits: Limits, threads: int | None, both_graphs: bool) -> None:
        manifest = bundle.manifest
        self.cache = (PagedCache if manifest.page_size else DenseCache)(manifest, limits)
        self.page_size = self.cache.page_size
        self.page_count = self.cache.page_count
        self._logits = np.empty((1, manifest.vocab_size), np.float32)
        weights = np.memmap(bundle.path / names.WEIGHTS, mode="r") if both_graphs else None
        files = (names.PREFILL, names.DECODE) if both_graphs else (names.PREFILL,)
        self._graphs = [_Graph(bundle, bundle.path / file, threads or _usable_cores(), weights) for file in files]

    def forward(self, batch: Batch) -> NDArray[np.float32]:
        graph = self._graphs[-1 if batch.is_decode else 0]
        rows = len(batch.logit_indices)
        placed, part = self.cache.place(batch)
        inputs = {
            names.INPUT_IDS: placed.token_ids,
            names.POSITION_IDS: placed.position_ids,
            names.QUERY_OFFSETS: placed.query_offsets,
            names.CACHED_LENGTHS: placed.cached_lengths,
            names.PAGE_TABLE: placed.page_table,
            names.LOGIT_INDICES: placed.logit_indices if rows else np.zeros(1, np.int32),  # a graph gives at least one
        }
        if len(self._logits) != max(rows, 1):
            self._logits = np.empty((max(rows, 1), self._logits.shape[1]), np.float32)
        logits = self._logits
        graph.run(inputs, self.cache, part, logits)
        if placed is not batch and names.LOGIT_INDICES not in graph.inputs:
            return logits[placed.logit_indices]
        return logits[:rows]

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        for copy in copies:
            self.cache.copy(copy)

    def close(self) -> None:
        self._graphs.clear()
        self.cache.tensors.clear()


class _Graph:
    def __init__(self, bundle: Bundle, file: Path, threads: int, weights: NDArray[np.uint8] | None) -> None:
        self._weights = weights  # the session reads them in place
        try:
            self._session = _open_session(bundle, file, threads, weights)
        except Exception as error:  # onnxruntime's and protobuf's errors share no narrower base
            raise damaged(file, summary(error)) from error
        self.inputs = {value.name for value in self._session.get_inputs()}
        self._binding = self._session.io_binding()
        self._bound: tuple[int, slice] | None = None
        self._arrays: dict[str, NDArray[Any]] = {}  # what the other names are bound to

    def run(
        self, inputs: dict[str, NDArray[np.int32]], cache: DenseCache | PagedCache, part: slice, logits: Tensor
    ) -> None:
        binding = self._binding
        # The cache's tensors move only when they grow, and binding them all would cost a few percent of a step.
        if self._bound != (wanted := (cache.moves, part)):
            self._bound = None
            for index, tensor in enumerate(cache.tensors):
                layer, kind = divmod(index, 2)
                value = ort.OrtValue.ortvalue_from_numpy(tensor[part])
                binding.bind_ortvalue_input(names.past(layer)[kind], value)
                binding.bind_ortvalue_output(names.present(layer)[kind], value)
            self._bound = wanted
        for name in self.inputs.intersection(inputs):
            if name in self._arrays and self._arrays[name].shape == inputs[name].shape:
                self._arrays[name][...] = inputs[name]
            else:
                self._arrays[name] = inputs[name].copy()
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(self._arrays[name]))
        if self._arrays.get(names.LOGITS) is not logits:
            self._arrays[names.LOGITS] = logits
            binding.bind_ortvalue_output(names.LOGITS, ort.OrtValue.ortvalue_from_numpy(logits))
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise TwostrokeError(f"onnxruntime could not run the graph: {summary(error)}.") from error


def _open_session(bundle: Bundle, file: Path, threads: int, weights: NDArray[np.uint8] | None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures arrive as exceptions
    options.enable_mem_pattern = False  # it would keep a plan and a buffer for each shape ever seen
    model: str | bytes = str(file)
    disabled = set()
    if weights is not None:
        options.add_external_initializers_from_files_in_memory([names.WEIGHTS], [weights], [weights.nbytes])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the other session needs the cores
        if bundle.manifest.dtype != "fp32":
            model = _widened(file) if bundle.manifest.target != "cpu" else model
            disabled = {"ConstantFolding"}  # it would give each session an fp32 copy of the weights
    return ort.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], disabled_optimizers=disabled, enable_fallback=False
    )


def _widened(file: Path) -> bytes:
    import onnx_ir as ir

    from twostroke.bundle.widen import widen

    model = ir.load(file)
    widen(model)
    return bytes(ir.to_proto(model).SerializeToString())


def _usable_cores() -> int:
    """Physical cores, within the process's affinity mask and its container's CPU quota."""
    import joblib

    return int(joblib.cpu_count(only_physical_cores=True))
