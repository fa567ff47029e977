"""What an encoder gives. It keeps each input's rows as they came, and pads an array only when it is asked for."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from twostroke.bundle import names
from twostroke.bundle.manifest import EncoderManifest
from twostroke.runtime.answers import Answers
from twostroke.runtime.encoder_inputs import Input
from twostroke.runtime.pooling import Floats


class Encoded:
    """Arrays are in the inputs' order, and padded on the right with zeros. What the model has no head for is None."""

    def __init__(
        self,
        manifest: EncoderManifest,
        inputs: list[Input],
        rows: dict[str, list[Floats]],
        layers: dict[int, str],
        answers: Answers,
    ) -> None:
        self.token_ids = [list(each.tokens.ids) for each in inputs]
        self.offsets = [each.offsets for each in inputs]  # each token's span of characters, for an input that was text
        self._unpooled = [each.unpooled for each in inputs]
        self._answers = answers
        self._encoding = manifest.encoding
        self._outputs = manifest.outputs
        self._rows = rows
        self._layers = layers

    @cached_property
    def attention_mask(self) -> NDArray[np.int64]:
        lengths = np.array(list(map(len, self.token_ids)), np.int64)
        return (np.arange(lengths.max(initial=0)) < lengths[:, None]).astype(np.int64)

    @cached_property
    def last_hidden_state(self) -> Floats:
        """[inputs, tokens, width]"""
        return self._padded(names.LAST_HIDDEN_STATE)

    @cached_property
    def hidden_states(self) -> dict[int, Floats]:
        """By the numbers that were given as `layers`."""
        return {layer: self._padded(name) for layer, name in self._layers.items()}

    @cached_property
    def embeddings(self) -> Floats | None:
        """[inputs, width]"""
        if self._encoding.pooling is None or self._encoding.scores:
            return None
        return self._raw_answers()

    @cached_property
    def logits(self) -> Floats | None:
        """[inputs, labels], [inputs, tokens, labels], or for spans [inputs, tokens, 2], padded so as never to win."""
        if self._encoding.scores:
            return self._raw_answers()
        match self._encoding.head:
            case "token":
                return self._padded(names.LOGITS)
            case "span":
                return self._padded(names.LOGITS, float(np.finfo(np.float32).min))
        return None

    @property
    def start_logits(self) -> Floats | None:
        return self.logits[..., 0] if self.logits is not None and self._encoding.head == "span" else None

    @property
    def end_logits(self) -> Floats | None:
        return self.logits[..., 1] if self.logits is not None and self._encoding.head == "span" else None

    def _raw_answers(self) -> Floats:
        return self._answers.of(self._rows[self._answers.output], self._unpooled, raw=True)

    def _padded(self, name: str, fill: float = 0) -> Floats:
        width = int(self._outputs[name].shape[-1])
        padded = np.full((*self.attention_mask.shape, width), fill, np.float32)
        for row, own in zip(padded, self._rows[name], strict=True):
            row[: len(own)] = own
        return padded
