"""Runs a bundle's engines. A decode step is an upload, one CUDA graph and a download."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, DecoderManifest
from twostroke.errors import TwostrokeError
from twostroke.plugins.binding import MAX_BANNED, Bias, FeedBack, Sample
from twostroke.runtime.backends.gpu import OUT_OF_MEMORY, Device, Gpu, OutOfMemoryError
from twostroke.runtime.backends.tensorrt.execution import Executor
from twostroke.runtime.backends.tensorrt.library import load_tensorrt
from twostroke.runtime.backends.tensorrt.pool import Pool, Pools
from twostroke.runtime.backends.tensorrt.staging import CHOICES, MAX_BIASED, SOURCES, Staging
from twostroke.runtime.backends.tensorrt.store import Engines
from twostroke.runtime.batch import Batch, Limits, Outputs, PageCopy
from twostroke.runtime.sampling import Choice


class TensorRTBackend:
    def __init__(self, bundle: Bundle, engines: Engines, limits: Limits, gpu: Gpu) -> None:
        self._manifest = bundle.manifest_as(DecoderManifest)
        self._spec = engines.spec
        self._max_batch = limits.max_batch
        self._library = load_tensorrt()
        self._kernels = self._library.use_kernels(gpu.sm)
        self._graphs: dict[int, Callable[[], None]] = {}  # by batch size
        self._device = device = Device(gpu)
        manifest = self._manifest
        spec = self._spec
        vocab_size = manifest.vocab_size
        try:
            with device.active():
                self._executor = Executor(self._library, device, engines)
                self._staging = Staging(device, manifest, spec.max_tokens, self._max_batch, spec.table_width(manifest))
                # Launches take turns at two places for their tokens, each with the event that says they have come.
                self._landings = [(device.pinned(self._max_batch, np.int32), device.event()) for _ in range(2)]
                self._tokens_address = device.allocate(4 * self._max_batch)
                self._workspace = device.allocate(self._kernels.sample_workspace(self._max_batch, vocab_size))
                self._logits = device.pinned((self._max_batch, vocab_size), np.float32)
                self._logits_address = device.allocate(self._logits.nbytes)
                self.pools = Pools(device, self._kernels, manifest, limits, spec.max_pages(manifest))
                device.synchronize()
        except BaseException:
            device.close()
            raise
        self.capacity = self.pools.capacity
        self.keeps_idle_pages = True

    def can_choose(self, choice: Choice) -> bool:
        return len(choice.banned) <= MAX_BANNED and len(choice.biased) <= MAX_BIASED and not choice.forced

    def reserve(self, pages: int) -> int:
        return self._reserve(self.pools.pages, pages)

    def run(self, batch: Batch, choices: Sequence[Choice] = ()) -> Outputs:
        rows = len(batch.logit_indices)
        with self._stepping(batch):
            wait = self._launch(batch, choices, sources=())
            logits = self._logits[len(choices) : rows]
            if len(logits):
                self._device.download(logits, self._logits_address + len(choices) * logits.strides[0])
            self._device.synchronize()
        return Outputs(wait(), logits)

    def launch(self, batch: Batch, choices: Sequence[Choice], sources: Sequence[int]) -> Callable[[], list[int]]:
        with self._stepping(batch):
            return self._launch(batch, choices, sources)

    def copy_pages(self, copies: Sequence[PageCopy]) -> None:
        for pool, windowed in (self.pools.pages, False), (self.pools.window, True):
            own = [copy for copy in copies if copy.windowed == windowed]
            if own:
                self._require(pool, max(max(copy.source, copy.destination) for copy in own))
                with self._device.active():
                    pool.copy(own)

    def close(self) -> None:
        self._graphs.clear()
        self._device.close()

    @contextmanager
    def _stepping(self, batch: Batch) -> Iterator[None]:
        self._check(batch)
        self._require(self.pools.pages, int(batch.page_table.max()))
        if self.capacity.window:
            self._require(self.pools.window, int(batch.window_page_table.max()))
        if self.capacity.slots:
            self._require(self.pools.slots, int(max(batch.read_slots.max(), batch.write_slots.max())))
        self._library.use_kernels(self._device.gpu.sm)
        with self._working():
            self._reserve_logits(len(batch.logit_indices))
            yield

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._device.active():
            try:
                yield
            except BaseException:
                try:
                    self._device.synchronize()
                finally:
                    self._staging.forget()
                raise

    def _launch(self, batch: Batch, choices: Sequence[Choice], sources: Sequence[int]) -> Callable[[], list[int]]:
        sequences = len(batch.cached_lengths)
        if batch.is_decode:
            size = min(1 << (sequences - 1).bit_length(), self._max_batch)
            self._staging.write(batch, size, choices, sources)
            self._decode(size)
        else:
            self._staging.write(batch, sequences, choices, sources)
            self._enqueue(False, len(batch.token_ids), sequences, max(len(batch.logit_indices), 1), len(choices))
        self._landings.reverse()
        place, landed = self._landings[0]
        tokens = place[: len(choices)]
        if choices:
            self._device.download(tokens, self._tokens_address)
        self._device.record(landed)

        def wait() -> list[int]:
            with self._working():
                self._device.wait(landed)
            return list(tokens.tolist())

        return wait

    def _decode(self, size: int) -> None:
        if size in self._graphs:
            self._graphs[size]()
        else:  # TensorRT must have run a shape once before it can be captured
            enqueue = partial(self._enqueue, True, size, size, size, size)
            enqueue()
            self._graphs[size] = self._device.capture(enqueue)

    def _enqueue(self, decode: bool, tokens: int, sequences: int, rows: int, choices: int) -> None:
        staging = self._staging
        stream = self._device.stream
        shared = self._spec.layout == "shared"
        if decode:
            token_ids = staging.addresses[names.INPUT_IDS]
            self._kernels.launch(FeedBack(token_ids, self._tokens_address, staging.addresses[SOURCES], tokens), stream)
        self._executor.enqueue(
            key=sequences if decode else "prefill",
            engine=int(decode and not shared),
            profile=int(decode and shared),
            shapes=self._spec.shapes(self._manifest, tokens, sequences, rows, self.pools.sizes()),
            addresses={**staging.addresses, **self.pools.bindings(), names.LOGITS: self._logits_address},
        )
        if choices:
            bias = (staging.bias_counts_address, staging.addends_address, choices, self._manifest.vocab_size)
            self._kernels.launch(Bias(self._logits_address, *bias, MAX_BIASED), stream)
            buffers = (staging.addresses[CHOICES], staging.seen_address, self._tokens_address, self._workspace)
            self._kernels.launch(Sample(self._logits_address, *buffers, choices, self._manifest.vocab_size), stream)

    def _reserve(self, pool: Pool, pages: int) -> int:
        if pages >= pool.size:  # one of the pool's is the filler page
            with suppress(OutOfMemoryError), self._device.active():
                size = pool.next_size(pages + 1)
                if size > pool.size:
                    self._drop_graphs()
                    pool.grow(size)
        return min(pages, pool.size - 1)

    def _require(self, pool: Pool, page: int) -> None:
        if self._reserve(pool, page + 1) <= page:
            raise OutOfMemoryError(OUT_OF_MEMORY)

    def _reserve_logits(self, rows: int) -> None:
        if rows <= len(self._logits):
            return
        self._drop_graphs()
        logits = self._device.pinned((min(2 * rows, self._spec.max_tokens), self._logits.shape[1]), np.float32)
        old = self._logits_address
        self._logits_address = self._device.allocate(logits.nbytes)
        self._logits = logits
        self._device.free(old)

    def _drop_graphs(self) -> None:
        """Before a buffer moves: they hold its address."""
        self._graphs.clear()
        self._device.drop_graphs()

    def _check(self, batch: Batch) -> None:
        """The GPU would read or write out of bounds, and say nothing."""
        manifest = self._manifest
        capacity = self.capacity
        table = batch.page_table
        longest = table.shape[1] * capacity.page_size
        for subject, values, least, most in (
            ("token id", batch.token_ids, 0, manifest.vocab_size - 1),
            ("position", batch.position_ids, 0, manifest.max_length - 1),
            ("page", table.ravel(), 0, capacity.pages - 1),
            ("window's page", batch.window_page_table.ravel(), 0, (capacity.window_pages or capacity.pages) - 1),
            ("slot", np.append(batch.read_slots, batch.write_slots), 0, max(capacity.slots - 1, 0)),
            ("logit index", batch.logit_indices, 0, len(batch.token_ids) - 1),
            ("count of new tokens", batch.query_lengths, 1, self._spec.max_tokens),
            ("sequence length", batch.cached_lengths + batch.query_lengths, 1, longest),
            ("count of tokens", np.array([len(batch.token_ids), len(batch.logit_indices)]), 0, self._spec.max_tokens),
            ("count of sequences", np.array([len(table)]), 1, self._max_batch),
            ("page table's width", np.array([table.shape[1]]), 1, self._spec.table_width(manifest)),
        ):
            if values.size and not least <= values.min() <= values.max() <= most:
                raise TwostrokeError(f"a batch has a {subject} outside {least:,} to {most:,}.")
