"""What logit_bias and the presence and frequency penalties add to a request's logits."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from twostroke.runtime.options import Options


class Biases:
    """As in OpenAI's API, the penalties count the generated tokens and not the prompt's."""

    _counted: int  # tokens of the history

    def __init__(self, options: Options, prompt_length: int) -> None:
        self._options = options
        self._prompt_length = prompt_length
        self._start([])

    def after(self, history: list[int]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """Tokens and their biases, valid until the next call. For a history that has grown, only its end is read."""
        options = self._options
        if options.presence_penalty or options.frequency_penalty:
            if history is not self._history:  # as another beam's is
                self._start(history)
            for token in history[self._counted :]:
                self._counts[token] += 1
                penalty = options.presence_penalty + self._counts[token] * options.frequency_penalty
                self._set(token, options.logit_bias.get(token, 0.0) - penalty)
            self._counted = len(history)
        return self._tokens[: len(self._places)], self._values[: len(self._places)]

    def _start(self, history: list[int]) -> None:
        bias = self._options.logit_bias
        self._history = history
        self._counted = self._prompt_length
        self._counts: Counter[int] = Counter()
        self._places: dict[int, int] = {token: place for place, token in enumerate(bias)}
        self._tokens: NDArray[np.intp] = np.array(list(bias), np.intp)
        self._values: NDArray[np.float32] = np.array(list(bias.values()), np.float32)

    def _set(self, token: int, value: float) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * place + 16)
            self._values = np.resize(self._values, 2 * place + 16)
        self._tokens[place] = token
        self._values[place] = value
