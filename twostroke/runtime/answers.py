"""From an encoder's outputs to what sentence-transformers gives: a text's vector, or a pair's scores."""

from collections.abc import Iterable, Sequence

import numpy as np

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle, EncoderManifest, Pooling
from twostroke.bundle.reference import load_tensors
from twostroke.runtime.activations import ACTIVATIONS
from twostroke.runtime.encoder_inputs import Input
from twostroke.runtime.pooling import Floats, apply_layers, pool, width_after

# Vectors that go through the layers together. numpy's threads spin after each product, and take the graph's cores.
_AT_ONCE = 256


class Answers:
    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest_as(EncoderManifest)
        encoding = manifest.encoding
        self._pooling = encoding.pooling or Pooling((encoding.recipe.default_pooling,))
        self._activation = encoding.recipe.activation
        self._weights = {}
        if names.POOLING_WEIGHTS in manifest.files:
            self._weights = load_tensors(bundle.file(names.POOLING_WEIGHTS))
        self.output = names.LOGITS if encoding.head == "sequence" else names.LAST_HIDDEN_STATE  # of the graph
        self.width = int(manifest.outputs[self.output].shape[-1])
        if self.output == names.LAST_HIDDEN_STATE:
            joined = len(self._pooling.modes) * width_after(self._pooling.before, self.width)
            whole = width_after(self._pooling.after, joined)
            self.width = min(self._pooling.width or whole, whole)

    def of(self, outputs: Sequence[Floats], unpooled: Sequence[int], raw: bool = False) -> Floats:
        """[inputs, width], from each input's output. `raw` leaves out the activation of the scores."""
        if not len(outputs):
            return np.empty((0, self.width), np.float32)
        return self._finished(self._pooled(outputs, unpooled), raw)

    def gather(
        self, count: int, batches: Iterable[tuple[list[int], list[Input], list[Floats]]], raw: bool = False
    ) -> Floats:
        """[count, width]. Each batch has the places of its inputs, those inputs, and their outputs."""
        answers = np.empty((count, self.width), np.float32)
        waiting: list[int] = []
        vectors: list[Floats] = []
        for places, inputs, outputs in batches:
            waiting += places
            vectors.append(self._pooled(outputs, [each.unpooled for each in inputs]))
            if len(waiting) >= _AT_ONCE:
                answers[waiting] = self._finished(np.concatenate(vectors), raw)
                waiting.clear()
                vectors.clear()
        if waiting:
            answers[waiting] = self._finished(np.concatenate(vectors), raw)
        return answers

    def _pooled(self, outputs: Sequence[Floats], unpooled: Sequence[int]) -> Floats:
        if self.output == names.LOGITS:
            return np.array(outputs, np.float32)
        return pool(self._pooling, self._weights, outputs, unpooled)

    def _finished(self, vectors: Floats, raw: bool) -> Floats:
        vectors = apply_layers(self._pooling.after, self._weights, vectors)[:, : self.width]
        return vectors if raw else ACTIVATIONS[self._activation](vectors)
