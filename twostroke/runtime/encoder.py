"""The public face of an encoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle
from twostroke.bundle.packing import Tokens, pack
from twostroke.errors import RequestError
from twostroke.runtime.batch import ENCODER_TOKENS, Limits
from twostroke.runtime.encoded import Encoded
from twostroke.runtime.graph import Graph
from twostroke.runtime.module import Stateless
from twostroke.runtime.prompts import PromptReader, for_each, is_integer, plain

Offsets = list[tuple[int, int]]


class Encoder(Stateless):
    def __init__(self, bundle: Bundle, graph: Graph, limits: Limits) -> None:
        super().__init__(bundle, graph)
        assert bundle.manifest.encoding is not None
        self._encoding, self._limits = bundle.manifest.encoding, limits
        self._read = PromptReader(bundle, limits.max_length)
        self.tokenizer, self.max_length, self.labels = self._read.tokenizer, limits.max_length, self._encoding.labels

    def encode(self, inputs: Any, layers: Sequence[int] = (), truncate: bool | None = None) -> Encoded:
        """Takes a list of any number of texts, pairs of texts or lists of token ids.

        Args:
            layers: Which of transformers' hidden_states to give. 0 is the embeddings', and -1 the last.
            truncate: Whether to cut a text that is too long. By default, only a model with a limit of its own does.
        """
        manifest = self.bundle.manifest
        states = [name for name in manifest.outputs if name.startswith(names.HIDDEN_STATES)]
        layers = plain(layers)
        if not isinstance(layers, list) or not all(is_integer(n) and -len(states) <= n < len(states) for n in layers):
            raise RequestError(
                f"layers is a list of numbers from {-len(states)} to {len(states) - 1}, not {layers!r:.60}."
            )
        items = plain(inputs)
        items = [items] if not isinstance(items, list) or (items and is_integer(items[0])) else items
        read = for_each(items, lambda item: self._tokens(item, truncate), "input")
        sequences = [tokens for tokens, _ in read]

        wanted = [name for name in manifest.outputs if name not in states or name in {states[n] for n in layers}]
        rows: dict[str, list[Any]] = {name: [None] * len(sequences) for name in wanted}
        for batch in self._batches([len(each.ids) for each in sequences]):
            feed = pack([sequences[index] for index in batch], self._encoding)
            for name, packed in self._graph.run(feed, wanted).items():
                if not np.isfinite(packed.sum(dtype=np.float32)):
                    raise RequestError(f"the model gave NaN or infinite {name}. Run `twostroke parity` on the bundle.")
                by_token = manifest.outputs[name].shape[0] == "tokens"
                for index, own in zip(
                    batch, np.split(packed, feed[names.QUERY_OFFSETS][1:-1]) if by_token else packed, strict=True
                ):
                    rows[name][index] = own
        return Encoded(manifest, sequences, [offsets for _, offsets in read], rows, {n: states[n] for n in layers})

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Neighbours in length, the longest first, since onnxruntime's own attention pads each to the longest."""
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        while order:
            count = min(max(ENCODER_TOKENS // lengths[order[0]], 1), self._limits.max_batch)
            yield order[:count]
            del order[:count]

    def _tokens(self, item: Any, truncate: bool | None) -> tuple[Tokens, Offsets | None]:
        texts, offsets = [item] if isinstance(item, str) else plain(item), None
        if isinstance(texts, list) and len(texts) in (1, 2) and all(isinstance(text, str) for text in texts):
            tokens, offsets = self._from_texts(texts, truncate)
        else:
            ids = self._read.token_ids(item)[: self._limit() if truncate else None]
            tokens = Tokens(ids, [0] * len(ids))
        if not tokens.ids:
            raise RequestError("the input is empty. Give at least one token.")
        if len(tokens.ids) > self.max_length:
            raise RequestError(
                f"the input has {len(tokens.ids):,} tokens, and {self._read.holds}. Shorten it, or pass truncate=True."
            )
        if 0 < self._encoding.token_types <= max(tokens.types):
            raise RequestError("this model has one token type, so it cannot take a pair.")
        return tokens, offsets

    def _from_texts(self, texts: list[Any], truncate: bool | None) -> tuple[Tokens, Offsets]:
        pooling, prefix = self._encoding.pooling, ""
        if pooling:
            prefix = pooling.prefix
            texts = [text.lower() if pooling.lowercase else text for text in (prefix + texts[0], *texts[1:])]
        codec, limit = self._read.need_codec("read text"), self._limit()
        cuts_by_default = pooling is not None and pooling.length == limit
        if cuts_by_default if truncate is None else truncate:
            encoded, spans = codec.encode_truncated(texts, limit, self._encoding.truncation_side)
        else:
            encoded = codec.encode(*texts)
            spans = encoded.offsets
        shifts = [len(prefix) if text == 0 else 0 for text in encoded.sequence_ids]  # to the caller's own characters
        offsets = [(max(a - by, 0), max(b - by, 0)) for (a, b), by in zip(spans, shifts, strict=True)]
        return Tokens(self._read.token_ids(encoded.ids), encoded.type_ids), offsets

    def _limit(self) -> int:
        """Where an input is cut, if it is."""
        pooling = self._encoding.pooling
        return min(pooling.length, self.max_length) if pooling and pooling.length else self.max_length
