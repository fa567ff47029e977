"""The sequences on which a bundle is compared with torch."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from twostroke.bundle.manifest import AttentionLayer
from twostroke.bundle.reference import Case

_PASSAGE = (
    "A two-stroke engine fires once on every turn of its crankshaft. As the piston rises, it squeezes the charge above "
    "it and draws a fresh one into the case below. As it falls, it opens a port in the cylinder wall, and the new "
    "mixture drives out the old. There are no valves to adjust, so the engine is light, cheap and easy to repair. "
)
_LONGEST_WINDOW_CROSSED = 1024  # a longer one would take minutes and gigabytes in eager torch
# It fills a step of 512 tokens and goes on into the next. Its decode steps then cross the edge of a page, and merge
# several of the CPU kernels' spans of 64 keys, or of the CUDA kernels' splits of 128 or more.
_LONG_PROMPT = 520
_EDGES = (128, 256, 511, 512)  # the first tokens of later splits and spans, and either side of a full step


def choose_cases(
    vocab_size: int,
    max_length: int,
    layers: tuple[AttentionLayer, ...],
    tokenizer: Tokenizer | None,
    may_jump: bool = True,
    refused_token: int | None = None,
) -> list[Case]:
    """Three short sequences, one whose positions reach the model's last, and one that crosses every boundary.

    A model that numbers its tokens in its own way has no answer for positions that jump. Without `may_jump` none do,
    and the long sequence is longer instead.
    """
    random = np.random.default_rng(0)

    def case(prompt: int, steps: int, natural: bool = False, spread: bool = False) -> Case:
        length = min(prompt + steps, max_length)
        prompt = max(length - steps, 1)
        token_ids = sample_tokens(length, vocab_size, tokenizer if natural else None, random)
        if refused_token is not None:
            token_ids[token_ids == refused_token] = (refused_token + 1) % vocab_size
        positions = np.arange(length)
        if spread:  # by ever larger jumps, up to the model's last position
            positions += np.geomspace(1, max_length - length + 1, length).round().astype(int) - 1
        edges = [row for row in _EDGES if row < prompt]
        rows = np.union1d([0, *(edges or [prompt // 3, prompt * 3 // 4])], np.arange(prompt - 1, length))
        return Case(token_ids.astype(np.int32), positions.astype(np.int32), prompt, rows.astype(np.int32))

    windows = [layer.window for layer in layers if layer.window and layer.window <= _LONGEST_WINDOW_CROSSED]
    longest = max(_LONG_PROMPT, max(windows, default=0) + 40)
    if not may_jump:
        longest = _LONGEST_WINDOW_CROSSED + 40
    short = [case(60, 6, natural=True), case(7, 8), case(1, 5), case(6, 4, spread=may_jump)]
    room = max_length - _EDGES[-1] - 1  # for decode steps after a full step
    return [*short, case(longest, min(20, room) if room >= 0 else 20, natural=True)]


def sample_tokens(
    length: int, vocab_size: int, tokenizer: Tokenizer | None, random: np.random.Generator
) -> NDArray[np.int64]:
    """Of a text, if there is a tokenizer."""
    text = [token for token in tokenizer.encode(_PASSAGE).ids if token < vocab_size] if tokenizer else None
    return np.resize(text, length) if text else random.integers(vocab_size, size=length)
