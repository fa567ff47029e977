"""Runs a bundle's graphs on onnxruntime, with the cache updated in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, DecoderManifest
from twostroke.cpu_kernels.shipping import ShippedKernels
from twostroke.runtime.backends.gpu import Gpu
from twostroke.runtime.backends.onnxruntime.cache import DenseCache, PagedCache
from twostroke.runtime.backends.onnxruntime.memory import DeviceMemory, HostMemory, Memory
from twostroke.runtime.backends.onnxruntime.page_pool import PagePool
from twostroke.runtime.backends.onnxruntime.session import failure, open_session, shared_weights
from twostroke.runtime.backends.onnxruntime.slot_state import SlotPool, SlotRows
from twostroke.runtime.batch import Batch, Limits, Outputs, PageCopy
from twostroke.runtime.capacity import without_working_rows
from twostroke.runtime.sampling import Choice, choose

Cache = DenseCache | PagedCache | PagePool
SlotState = SlotPool | SlotRows

_MOST_PADDING = 1024  # tokens. More would cost more than a second pass over the weights.


class OnnxRuntimeBackend:
    """Each session that packs the weights for its matrix kernels, or moves them to a GPU, holds a copy of them.

    So either one session runs every step on prefill.onnx, which is the fast way, or both graphs get a session on the
    CPU and share one copy of the file.
    """

    def __init__(
        self,
        bundle: Bundle,
        limits: Limits,
        threads: int | None,
        gpu: Gpu | None,
        both_graphs: bool,
        kernels: ShippedKernels | None,
    ) -> None:
        manifest = bundle.manifest_as(DecoderManifest)
        self._is_ragged = bundle.target.ragged
        self._memory = DeviceMemory(gpu) if gpu else HostMemory()
        shared = shared_weights(bundle) if both_graphs else None
        self._logits = np.empty((1, manifest.vocab_size), np.float32)
        files = (names.PREFILL, names.DECODE) if both_graphs else (names.PREFILL,)
        with self._memory.active():
            self._graphs = [
                _Graph(open_session(bundle, file, threads, gpu, shared, kernels), self._memory) for file in files
            ]
            inputs = self._graphs[0].inputs
            has_our_attention = not inputs.isdisjoint((names.PAGE_TABLE, names.WINDOW_PAGE_TABLE))
            self.cache: Cache
            if manifest.page_size:
                self.cache = PagedCache(manifest, limits)
            elif has_our_attention or (self._is_ragged and not manifest.layers):
                self.cache = PagePool(manifest, limits)
            else:
                self.cache = DenseCache(manifest, limits, self._memory)
            self.capacity = self.cache.capacity
            recurrent = manifest.state_of_kind("slot")
            self.slots: SlotState
            if recurrent and names.READ_SLOTS not in inputs:
                if limits.cache_bytes is not None:
                    self.capacity = without_working_rows(self.capacity, limits.max_batch)
                self.slots = SlotRows(recurrent, self._memory, self.capacity.seats(limits.max_batch))
            else:
                self.slots = SlotPool(recurrent, self.capacity.slots)
        self.keeps_idle_pages = limits.cache_bytes is not None

    def can_choose(self, choice: Choice) -> bool:
        return True

    def reserve(self, pages: int) -> int:
        return pages  # its caches grow as they are written

    def run(self, batch: Batch, choices: Sequence[Choice] = ()) -> Outputs:
        logits = self._forward(batch)
        return Outputs(list(map(choose, logits, choices)), logits[len(choices) :])

    def _forward(self, batch: Batch) -> NDArray[np.float32]:
        with self._memory.active():
            if len(groups := self._groups(batch)) == 1:
                return self._run(batch)
            logits = np.empty((len(batch.logit_indices), self._logits.shape[1]), np.float32)
            for part, rows in map(batch.only, groups):
                logits[rows] = self._run(part)
            return logits

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        for copy in copies:
            with self._memory.active():
                self.cache.copy(copy)

    def close(self) -> None:
        self._graphs.clear()
        self.cache.tensors.clear()
        self.slots.tensors.clear()
        self._memory.close()

    def _groups(self, batch: Batch) -> list[list[int]]:
        """The sequences that go through one run together. onnxruntime's attention pads each to the longest."""
        tokens, sequences = len(batch.token_ids), list(range(len(batch.cached_lengths)))
        if tokens == len(sequences) or isinstance(self.cache, PagePool):
            return [sequences]
        lengths, groups = batch.query_lengths.tolist(), list[list[int]]()
        for index in sorted(sequences, key=lambda index: -lengths[index]):
            padding = sum(lengths[groups[-1][0]] - lengths[each] for each in (*groups[-1], index)) if groups else 0
            if groups and (padding <= _MOST_PADDING if self._is_ragged else lengths[groups[-1][0]] == 1):
                groups[-1].append(index)
            else:
                groups.append([index])
        return groups

    def _run(self, batch: Batch) -> NDArray[np.float32]:
        graph = self._graphs[-1 if batch.is_decode else 0]
        rows = len(batch.logit_indices)
        placed = self.cache.place(batch)
        self.slots.read(placed)
        if len(self._logits) != max(rows, 1):
            self._logits = np.empty((max(rows, 1), self._logits.shape[1]), np.float32)
        self._memory.synchronize()
        graph.run(placed.inputs(), (self.cache, self.slots), self._logits)
        self.slots.write(placed)
        return self._logits[:rows] if names.LOGIT_INDICES in graph.inputs else self._logits[placed.logit_indices]


class _Graph:
    """Binds again only what has moved: binding everything would cost a few percent of a step."""

    def __init__(self, session: ort.InferenceSession, memory: Memory) -> None:
        self._session = session
        self._memory = memory
        self.inputs = {value.name for value in session.get_inputs()}
        self._outputs = {value.name for value in session.get_outputs()}
        self._binding = session.io_binding()
        self._versions: dict[Cache | SlotState, object] = {}  # as they were bound
        self._arrays: dict[str, NDArray[Any]] = {}  # what the names other than the cache's are bound to

    def run(self, inputs: dict[str, NDArray[np.int32]], state: tuple[Cache, SlotState], logits: NDArray[Any]) -> None:
        binding = self._binding
        memory = self._memory
        for part in state:
            if self._versions.get(part) != part.version:
                self._versions.pop(part, None)
                for tensor, shape, address in part.bindings():
                    where = (*memory.place, memory.onnx_type(tensor), shape, address)
                    binding.bind_input(tensor.input, *where)
                    if tensor.output in self._outputs:  # our kernels write into the input
                        binding.bind_output(tensor.output, *where)
                self._versions[part] = part.version
        for name in self.inputs.intersection(inputs):
            # For a GPU, binding an input is what copies it there.
            if (
                isinstance(memory, HostMemory)
                and name in self._arrays
                and self._arrays[name].shape == inputs[name].shape
            ):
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
            raise failure(error) from error
