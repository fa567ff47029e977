"""What a set of engines is built for, and the shapes that its profiles allow."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from twostroke.bundle import names
from twostroke.bundle.manifest import (
    AttentionLayer,
    DecoderManifest,
    EncoderManifest,
    Manifest,
    ModuleManifest,
    StatelessManifest,
    StateTensor,
)
from twostroke.errors import TwostrokeError
from twostroke.runtime.batch import ENCODER_TOKENS, Limits
from twostroke.runtime.capacity import most_slots

Layout = Literal["split", "shared"]  # a decoder's
AttentionKind = Literal["plugin", "native"]
Shape = tuple[int, ...]

_LEAST_PAGES = 2  # the filler page, and one to use
# The builder may allocate past and present at the usual shapes, to time its layers. No layer's time depends on them.
_USUAL_PAGES = 16
_MOST_ELEMENTS = 2**31 - 1  # in one of TensorRT's tensors
_MOST_SCORES = 16 * 512**2  # for each attention head of a padded encoder


class EngineSpec(msgspec.Struct, frozen=True):
    """Everything that an engine depends on. Its hash is the engine's key in the cache."""

    bundle: str  # a digest of the graphs and the weights
    tensorrt: str
    builder: str  # a digest of the plugin's and the builder's source
    gpu: str | None  # its name and architecture, or the second alone. None: any that TensorRT-RTX supports.
    cache_bytes: int | None  # what that GPU holds beside the weights
    layout: Layout | None
    attention: AttentionKind
    max_batch: int
    max_length: int

    @property
    def sm(self) -> int | None:
        return int(self.gpu.rpartition("sm_")[2]) if self.gpu else None

    @property
    def limits(self) -> Limits:
        return Limits(self.max_batch, self.max_length)

    @property
    def max_tokens(self) -> int:
        return self.limits.step_tokens + self.max_batch

    @property
    def padded_sequences(self) -> int:
        """The most in one run of a padded encoder. TensorRT sets memory aside for so many of the greatest length."""
        return min(max(_MOST_SCORES // self.max_length**2, 1), self.max_batch)

    @property
    def engines(self) -> dict[str, tuple[str, list[bool]]]:
        """By engine file: the graph that it is built from, and whether each of its profiles is for decoding."""
        if self.layout is None:
            return {"model.engine": (names.MODEL, [False])}
        if self.layout == "shared":
            return {"shared.engine": (names.PREFILL, [False, True])}
        return {"prefill.engine": (names.PREFILL, [False]), "decode.engine": (names.DECODE, [True])}

    def table_width(self, manifest: DecoderManifest) -> int:
        return -(-self.max_length // _page_size(manifest))

    def max_pages(self, manifest: DecoderManifest) -> int:
        """With the page for filler rows."""
        paged = manifest.state_of_kind("paged")
        widest = _page_size(manifest) * max((tensor.entry_size for tensor in paged), default=1)
        bounds = [self.max_batch * self.table_width(manifest) + 1, _MOST_ELEMENTS // widest]
        unbounded = [tensor for tensor in paged if not tensor.window] or paged  # a window's pool may be much smaller
        if self.cache_bytes is not None and paged:
            page_bytes = _page_size(manifest) * sum(tensor.entry_bytes for tensor in unbounded)
            bounds.append(max(self.cache_bytes // page_bytes, _LEAST_PAGES))
        return min(bounds)

    def max_slots(self, manifest: DecoderManifest) -> int:
        """With the slot for filler rows."""
        slots = most_slots(self.max_batch) + 1
        elements = slots * max((tensor.entry_size for tensor in manifest.state_of_kind("slot")), default=0)
        if elements > _MOST_ELEMENTS:
            raise TwostrokeError(
                f"with max_batch={self.max_batch}, one layer's recurrent states have {elements:,} numbers, "
                f"and TensorRT takes {_MOST_ELEMENTS:,} in a tensor. Lower max_batch."
            )
        return slots

    def profile(self, manifest: Manifest, decode: bool) -> list[dict[str, Shape]]:
        """The least, the usual and the greatest shapes."""
        if not isinstance(manifest, DecoderManifest):
            return self._stateless_profile(manifest)
        batch = self.max_batch
        most_pages = self.max_pages(manifest)
        fewest = _pools(manifest, _LEAST_PAGES, _LEAST_PAGES)
        usual_pools = _pools(manifest, min(_USUAL_PAGES, most_pages), _LEAST_PAGES)
        largest = _pools(manifest, most_pages, self.max_slots(manifest))
        least = self.shapes(manifest, tokens=1, sequences=1, rows=1, pools=fewest)
        if decode:
            usual = self.shapes(manifest, tokens=batch, sequences=batch, rows=batch, pools=usual_pools)
            most = self.shapes(manifest, tokens=batch, sequences=batch, rows=batch, pools=largest)
        else:
            usual = self.shapes(manifest, tokens=self.limits.step_tokens, sequences=1, rows=1, pools=usual_pools)
            most = self.shapes(manifest, self.max_tokens, sequences=batch, rows=self.max_tokens, pools=largest)
        return [least, usual, most]

    def misfit(self, manifest: StatelessManifest, shapes: dict[str, Shape]) -> str | None:
        """Why an encoder's or a module's inputs are outside the profile, if they are."""
        most = self.profile(manifest, decode=False)[2]
        for name, shape in shapes.items():
            if any(size > bound for size, bound in zip(shape, most[name], strict=True)):
                return f"{name} has the shape {list(shape)}, and the engine takes up to {list(most[name])}"
        return None

    def _stateless_profile(self, manifest: StatelessManifest) -> list[dict[str, Shape]]:
        axes = self._axes(manifest)
        profile: list[dict[str, Shape]] = [{}, {}, {}]
        for name, tensor in manifest.inputs.items():
            for which, shapes in enumerate(profile):
                shapes[name] = tuple(axes[size][which] if isinstance(size, str) else size for size in tensor.shape)
        return profile

    def _axes(self, manifest: StatelessManifest) -> dict[str, tuple[int, int, int]]:
        """max_batch bounds a module's leading axes, and max_length its others, unless its example was larger."""
        if isinstance(manifest, EncoderManifest):
            tokens = max(ENCODER_TOKENS, self.max_length)
            return {
                "tokens": (1, tokens, tokens),
                "sequences + 1": (2, min(self.max_batch, 16) + 1, self.max_batch + 1),
                "sequences": (1, self.padded_sequences, self.padded_sequences),
                "length": (1, min(self.max_length, 64), self.max_length),
            }
        leading = {spec.shape[0] for spec in manifest.inputs.values() if spec.shape}
        sizes = {}
        for name, axis in manifest.axes.items():
            most = max(self.max_batch if name in leading else self.max_length, axis.example)
            sizes[name] = axis.least, axis.example, min(most, axis.most or most)
        return sizes

    def shapes(
        self, manifest: DecoderManifest, tokens: int, sequences: int, rows: int, pools: Mapping[StateTensor, int]
    ) -> dict[str, Shape]:
        """`pools` has each state tensor's pages or slots. A graph need not take every one of these inputs."""
        caches = {}
        for tensor, size in pools.items():
            is_paged = tensor.kind == "paged"
            caches[tensor.input] = (
                tensor.paged_shape(size, _page_size(manifest)) if is_paged else tensor.slot_shape(size)
            )
        return {
            names.INPUT_IDS: (tokens,),
            names.POSITION_IDS: (tokens,),
            names.LOGIT_INDICES: (rows,),
            names.QUERY_OFFSETS: (sequences + 1,),
            names.CACHED_LENGTHS: (sequences,),
            names.PAGE_TABLE: (sequences, self.table_width(manifest)),
            names.WINDOW_PAGE_TABLE: (sequences, self.table_width(manifest)),
            names.READ_SLOTS: (sequences,),
            names.WRITE_SLOTS: (sequences,),
            **caches,
        }


class CheckPlan(msgspec.Struct, frozen=True):
    """How parity would check a decoder's engines."""

    max_batch: int  # the reference's sequence i takes place i % max_batch
    steps: Sequence[Sequence[tuple[int, int, int]]]  # each is some sequences, and where their new tokens start and stop
    tolerances: Sequence[Sequence[float]]  # for each of the reference's sequences, one for each row of its logits
    mask_tolerance: float
    mean_tolerance: float | None


def attention_layers(manifest: Manifest) -> tuple[AttentionLayer, ...]:
    """Those that the plugin runs. A module's attention is made of standard operators."""
    return () if isinstance(manifest, ModuleManifest) else manifest.layers


def _pools(manifest: DecoderManifest, pages: int, slots: int) -> dict[StateTensor, int]:
    return {tensor: pages if tensor.kind == "paged" else slots for tensor in manifest.state}


def _page_size(manifest: DecoderManifest) -> int:
    assert manifest.page_size is not None
    return manifest.page_size
