"""The sequences that quantization is calibrated and judged on. Both kinds reach over all of a model's positions.

Feedback (GPTQ) moves rounding error into the directions that its inputs do not take. A model with a position table has
directions that only late positions take, so calibrating on early ones alone ruins the late ones.
"""

from dataclasses import dataclass
from importlib import resources
from math import ceil

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from twostroke.errors import TwostrokeError

_LEAST_TOKENS = 320  # of a text
_MOST_TOKENS = 8192
LONGEST_SAMPLE = 1024  # the most tokens in a sequence. Over a longer context, their positions are spread.
ENOUGH_SEEN = 2 * LONGEST_SAMPLE  # tokens to calibrate on
_HELD_OUT = LONGEST_SAMPLE  # tokens that only measure the loss
_SHORT = 64  # tokens in a short sequence
_PIECE = 128  # the most tokens between two jumps in position
_LEAD = 16  # tokens that stay at the first positions, where attention rests when it has nothing to read


@dataclass(frozen=True)
class Reach:
    positions: range  # the position_ids that a bundle takes, and that torch has an answer for
    offset: int = 0  # what the bundle adds to them


@dataclass(frozen=True)
class Sample:
    ids: list[int]
    positions: NDArray[np.int64]  # [tokens] rising, with jumps if the model holds more tokens than these


@dataclass(frozen=True)
class Samples:
    seen: list[Sample]  # to calibrate on
    short: list[Sample]  # the start of the same text, in short sequences
    held_out: list[Sample]  # to measure the loss on
    own_tokens: int  # how many of the first held-out tokens are from the text that was asked for


def check_text(tokenizer: Tokenizer | None, text: str | None, vocab_size: int) -> None:
    """Raises what `choose_samples` would, before the model's positions are known."""
    choose_samples(tokenizer, text, vocab_size, range(LONGEST_SAMPLE))


def choose_samples(tokenizer: Tokenizer | None, text: str | None, vocab_size: int, positions: range) -> Samples:
    """A short text is made up with the built-in one. Repeating it would hide the loss: a model copies what it read."""
    if tokenizer is None:
        if text is not None:
            raise TwostrokeError("a calibration text needs a tokenizer, and the model has none. Pass tokenizer=.")
        built_in = _Text(np.random.default_rng(0).integers(vocab_size, size=ENOUGH_SEEN + _HELD_OUT).tolist(), [], [])
    else:
        file = resources.files(__package__).joinpath("calibration.txt")
        built_in = _read(tokenizer, file.read_text(encoding="utf-8"), vocab_size)
    seen, held_out = built_in.split(min(len(built_in.ids) // 2, _HELD_OUT))
    own_tokens = len(held_out)

    if tokenizer is not None and text is not None:
        own = _read(tokenizer, text, vocab_size)
        if len(own.ids) < _LEAST_TOKENS:
            raise TwostrokeError(f"the calibration text has {len(own.ids)} tokens. Give it at least {_LEAST_TOKENS}.")
        own_tokens = min(len(own.ids) // 3, _HELD_OUT)
        own_seen, own_held_out = own.split(own_tokens)
        seen = (own_seen + seen)[: max(len(own_seen), ENOUGH_SEEN)]
        held_out = (own_held_out + held_out)[:_HELD_OUT]
    elif len(built_in.ids) < _LEAST_TOKENS:
        raise TwostrokeError("the tokenizer makes too few tokens of the built-in text. Give a calibration text.")
    short = _cut(seen[:ENOUGH_SEEN], built_in, positions[:_SHORT])
    return Samples(_cut(seen, built_in, positions), short, _cut(held_out, built_in, positions), own_tokens)


@dataclass(frozen=True)
class _Text:
    ids: list[int]
    before: list[int]  # the special tokens that the tokenizer puts around any text, and so around each sequence
    after: list[int]

    def split(self, held_out: int) -> tuple[list[int], list[int]]:
        cut = len(self.ids) - held_out
        return self.ids[:cut], self.ids[cut:]


def _read(tokenizer: Tokenizer, text: str, vocab_size: int) -> _Text:
    encoded = tokenizer.encode(text[: 32 * _MOST_TOKENS])
    own = [index for index, special in enumerate(encoded.special_tokens_mask) if not special]
    start, stop = (own[0], own[-1] + 1) if own else (len(encoded), len(encoded))
    ids = [token for token in encoded.ids[start:stop] if token < vocab_size]
    return _Text(ids[:_MOST_TOKENS], before=encoded.ids[:start], after=encoded.ids[stop:])


def _cut(ids: list[int], text: _Text, positions: range) -> list[Sample]:
    """The nearest whole number of full sequences. If the last lacks tokens, it takes the first ones again."""
    length = min(LONGEST_SAMPLE, len(positions))
    room = length - len(text.before) - len(text.after)
    count = max(round(len(ids) / room), 1)
    rows = np.resize(ids, (count, room)).tolist()
    return [
        Sample(text.before + row + text.after, _spread(length, positions, index, count))
        for index, row in enumerate(rows)
    ]


def _spread(length: int, positions: range, index: int, count: int) -> NDArray[np.int64]:
    """The positions of one of `count` sequences.

    The sequence is cut into pieces, and the range into as many zones, one for each. The first sequence has its pieces
    at the start of their zones, and the last at the end. A sequence that is alone goes from the one to the other.
    """
    pieces = ceil(length / _PIECE)
    piece = np.arange(length) * pieces // length  # [tokens]
    within_zone = index / (count - 1) if count > 1 else piece / max(pieces - 1, 1)
    skipped = np.round((len(positions) - length) * (piece + within_zone) / pieces).astype(np.int64)
    skipped[:_LEAD] = 0
    return positions.start + np.arange(length) + skipped
