"""What a set of engines is built for, and the shapes that its profiles allow."""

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
from twostroke.runtime.batch import ENCODER_TOKENS, Limits

Layout = Literal["split", "shared"]  # a decoder's
AttentionKind = Literal["plugin", "native"]
Shape = tuple[int, ...]

_ITEM_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
_LEAST_PAGES = 2  # the filler page, and one to use
# The builder may allocate past and present at the usual shapes, to time its layers. No layer's time depends on them.
_USUAL_PAGES = 16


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
        widest = _page_size(manifest) * max(tensor.entry_size for tensor in manifest.state)
        bounds = [self.max_batch * self.table_width(manifest) + 1, (2**31 - 1) // widest]  # TensorRT's largest tensor
        if self.cache_bytes is not None:
            page_bytes = _page_size(manifest) * sum(map(entry_bytes, manifest.state))
            bounds.append(max(self.cache_bytes // page_bytes, _LEAST_PAGES))
        return min(bounds)

    def profile(self, manifest: Manifest, decode: bool) -> list[dict[str, Shape]]:
        """The least, the usual and the greatest shapes."""
        if not isinstance(manifest, DecoderManifest):
            sizes_by_axis = self._axes(manifest)
            return [
                {
                    n: tuple(sizes_by_axis[x][i] if isinstance(x, str) else x for x in each.shape)
                    for n, each in manifest.inputs.items()
                }
                for i in range(3)
            ]
        batch = self.max_batch
        most_pages = self.max_pages(manifest)
        usual_pages = min(_USUAL_PAGES, most_pages)
        least = self.shapes(manifest, tokens=1, sequences=1, rows=1, pages=_LEAST_PAGES)
        if decode:
            usual = self.shapes(manifest, tokens=batch, sequences=batch, rows=batch, pages=usual_pages)
            most = self.shapes(manifest, tokens=batch, sequences=batch, rows=batch, pages=most_pages)
        else:
            usual = self.shapes(manifest, tokens=self.limits.step_tokens, sequences=1, rows=1, pages=usual_pages)
            most = self.shapes(manifest, self.max_tokens, sequences=batch, rows=self.max_tokens, pages=most_pages)
        return [least, usual, most]

    def misfit(self, manifest: StatelessManifest, shapes: dict[str, Shape]) -> str | None:
        """Why an encoder's or a module's inputs are outside the profile, if they are."""
        most = self.profile(manifest, decode=False)[2]
        for name, shape in shapes.items():
            if any(size > bound for size, bound in zip(shape, most[name], strict=True)):
                return f"{name} has the shape {list(shape)}, and the engine takes up to {list(most[name])}"
        return None

    def _axes(self, manifest: StatelessManifest) -> dict[str, tuple[int, int, int]]:
        """max_batch bounds a module's leading axes, and max_length its others, unless its example was larger."""
        if isinstance(manifest, EncoderManifest):
            tokens = max(ENCODER_TOKENS, self.max_length)
            return {
                "tokens": (1, tokens, tokens),
                "sequences + 1": (2, min(self.max_batch, 16) + 1, self.max_batch + 1),
            }
        leading, sizes = {spec.shape[0] for spec in manifest.inputs.values() if spec.shape}, {}
        for name, axis in manifest.axes.items():
            most = max(self.max_batch if name in leading else self.max_length, axis.example)
            sizes[name] = axis.least, axis.example, min(most, axis.most or most)
        return sizes

    def shapes(self, manifest: DecoderManifest, tokens: int, sequences: int, rows: int, pages: int) -> dict[str, Shape]:
        caches = {tensor.input: tensor.paged_shape(pages, _page_size(manifest)) for tensor in manifest.state}
        return {
            names.INPUT_IDS: (tokens,),
            names.POSITION_IDS: (tokens,),
            names.LOGIT_INDICES: (rows,),
            names.QUERY_OFFSETS: (sequences + 1,),
            names.CACHED_LENGTHS: (sequences,),
            names.PAGE_TABLE: (sequences, self.table_width(manifest)),
            **caches,
        }


def attention_layers(manifest: Manifest) -> tuple[AttentionLayer, ...]:
    """Those that the plugin runs. A module's attention is made of standard operators."""
    return () if isinstance(manifest, ModuleManifest) else manifest.layers


def entry_bytes(tensor: StateTensor) -> int:
    return _ITEM_BYTES[tensor.dtype] * tensor.entry_size


def _page_size(manifest: DecoderManifest) -> int:
    assert manifest.page_size is not None
    return manifest.page_size
