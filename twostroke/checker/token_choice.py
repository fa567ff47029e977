"""Checks a backend that chooses tokens on its own device against the host."""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from twostroke.errors import TwostrokeError
from twostroke.runtime.batch import Batch, Chunk, LaunchingBackend, Limits
from twostroke.runtime.placement import Placement
from twostroke.runtime.sampling import Choice, candidates, constrain


def check_token_choice(placement: Placement) -> None:
    """A backend that chooses tokens where its logits are must choose among the host's candidates."""
    batch = Batch.pack([Chunk([0], 0, [0], [0])])
    with closing(placement.open(Limits(max_batch=1, max_length=1))) as backend:
        logits = backend.run(batch).logits[0].copy()
        history = [int(logits.argmax())]
        choices = [
            Choice(history),
            Choice(history, repetition_penalty=9.0, banned=[1]),
            _favouring_token_1(history),
            *(Choice(history, seed, temperature=2.0, top_k=40, top_p=0.6) for seed in range(4)),
        ]
        for choice in choices:
            scores = logits.copy()
            constrain(scores, choice)
            # With a margin for rounding.
            kept, _ = candidates(scores, choice.temperature or 1, choice.top_k or 1, choice.top_p + 0.01, 0)
            if backend.run(batch, [choice]).tokens[0] not in kept:
                raise TwostrokeError(f"{placement.name} chooses other tokens than the host does, so it is not used.")
        if isinstance(backend, LaunchingBackend) and not _feeds_tokens_back(backend):
            raise TwostrokeError(f"{placement.name} decodes other tokens than it chose, so it is not used.")


def _feeds_tokens_back(backend: LaunchingBackend) -> bool:
    """Whether a step that takes its token from the last one caches what a step that is given that token does."""

    def step(token: int, position: int) -> Batch:
        chunk = Chunk([token], position, [0], [0])
        if backend.capacity.slots:
            chunk = chunk._replace(read_slot=position, write_slot=position + 1)
        return Batch.pack([chunk])

    def logits_after(token: int) -> NDArray[np.float32]:
        backend.run(step(token, 1))
        return backend.run(step(0, 2)).logits.copy()

    token_1 = _favouring_token_1([0])
    backend.launch(step(0, 0), [token_1], sources=[])
    backend.launch(step(0, 1), [token_1], sources=[0])()
    found = backend.run(step(0, 2)).logits.copy()
    from_chosen = np.abs(found - logits_after(1)).max()
    from_placeholder = np.abs(found - logits_after(0)).max()
    return bool(from_chosen <= from_placeholder / 10)


def _favouring_token_1(history: list[int]) -> Choice:
    return Choice(history, biased=np.array([1]), biases=np.array([1e4], np.float32))
