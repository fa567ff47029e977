"""Token choice, with transformers' processors in transformers' order.

The sampling kernel and cpp/src/sampling.cpp are this module's twins. Weights are added in float64, where the order of a
sum does not change the token.
"""

import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime.biases import Biases
from twostroke.runtime.options import Options

Scores = NDArray[np.float32]
Tokens = NDArray[np.intp]

NOT_FINITE, NO_TOKEN_LEFT = -1, -2  # in place of a token, so that one row's failure spares the others
_MASK = 2**64 - 1
_BELOW_ONE = 1 - 2**-50


class Choice(NamedTuple):
    """How to choose one token. It holds no state, so a token does not depend on its neighbours in a batch."""

    history: list[int]
    seed: int = 0
    counter: int = 0
    temperature: float = 0.0  # 0 for greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    banned: Sequence[int] = ()
    forced: Sequence[int] = ()
    biased: Tokens = np.empty(0, np.intp)  # distinct tokens
    biases: Scores = np.empty(0, np.float32)  # which are added to their logits before anything else


class Policy:
    """What one request's options mean at each length."""

    def __init__(self, options: Options, prompt_length: int, final_length: int) -> None:
        self._options = options
        self._prompt_length = prompt_length
        self._final_length = final_length
        new_tokens = options.min_new_tokens
        self._min_length = options.min_length if new_tokens is None else prompt_length + new_tokens
        self._biases = Biases(options, prompt_length)
        self._seed = secrets.randbits(64) if options.seed is None else options.seed & _MASK
        self._temperature = max(options.temperature, 1e-30) if options.do_sample else 0.0

    def next_choice(self, history: list[int]) -> Choice:
        return self._choice(history, len(history))

    def choice_ahead(self, history: list[int]) -> Choice | None:
        """The choice after one more token, unless the host must know that token to make it."""
        options = self._options
        if options.no_repeat_ngram_size or options.presence_penalty or options.frequency_penalty:
            return None
        return self._choice(history, len(history) + 1)

    def _choice(self, history: list[int], length: int) -> Choice:
        options = self._options
        forced = []
        if options.forced_bos_token_id is not None and length == 1:
            forced = [options.forced_bos_token_id]
        if options.forced_eos_token_id is not None and length == self._final_length - 1:
            forced = options.forced_end_tokens
        banned = options.suppress_tokens
        if length < self._min_length and not forced:
            banned = banned + options.end_tokens
        if options.no_repeat_ngram_size and not forced:
            banned = banned + _completing_ngrams(history, options.no_repeat_ngram_size)
        if length == max(self._prompt_length, 1 if options.forced_bos_token_id is None else 2):
            banned = banned + options.begin_suppress_tokens
        warps = (self._temperature, options.top_k, options.top_p, options.min_p, options.repetition_penalty)
        return Choice(
            history, self._seed, length - self._prompt_length, *warps, banned, forced, *self._biases.after(history)
        )


def choose(logits: Scores, choice: Choice) -> int:
    """A token, or a code for `checked`, from [vocab] logits, which are overwritten."""
    constrain(logits, choice)
    return pick(logits, choice)


def constrain(logits: Scores, choice: Choice) -> None:
    if len(choice.biased):
        logits[choice.biased] += choice.biases
    penalty = choice.repetition_penalty
    if penalty != 1:
        seen = np.array(choice.history)
        scores = logits[seen]
        logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
    if choice.forced:
        logits[:] = -np.inf
        logits[choice.forced] = 0
    for token in choice.banned:
        logits[token] = -math.inf


def pick(scores: Scores, choice: Choice) -> int:
    best = int(scores.argmax())  # it finds a NaN, if there is one
    score = float(scores[best])
    if not math.isfinite(score):
        return NO_TOKEN_LEFT if score == -math.inf else NOT_FINITE
    if not choice.temperature:
        return best
    tokens, weights = candidates(scores, choice.temperature, choice.top_k, choice.top_p, choice.min_p)
    return int(tokens[draw(weights, uniform(choice.seed, choice.counter))])


def checked(token: int) -> int:
    if token < 0:
        raise failure(token)
    return token


def check_finite(logits: Scores) -> None:
    if not math.isfinite(logits.max()):
        raise failure(NOT_FINITE)


def failure(code: int) -> TwostrokeError:
    if code == NO_TOKEN_LEFT:
        return RequestError("the options leave no token to choose. Suppress fewer, or lower repetition_penalty.")
    return TwostrokeError(
        "the model gave NaN or infinite logits. Run `twostroke parity` to see whether the bundle is damaged; "
        "if it is fp16, export it as bf16 or fp32."
    )


def log_softmax(logits: Scores) -> Scores:
    shifted: Scores = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def alternatives(logprobs: Scores, count: int) -> dict[int, float]:
    """The likeliest tokens, the best first."""
    if not count:
        return {}
    best = best_indices(logprobs, count)
    best = best[np.argsort(-logprobs[best], kind="stable")[:count]]
    return dict(zip(best.tolist(), logprobs[best].tolist(), strict=True))


def nth_seed(seed: int, index: int) -> int:
    """For each of a prompt's samples. Adding the index would give seed 1's first sample to seed 0 as its second."""
    return int(uniform(seed, -1 - index) * 2**53) if index else seed


def uniform(seed: int, counter: int) -> float:
    """Output number `counter` of SplitMix64, in [0, 1)."""
    state = (seed + (counter + 1) * 0x9E3779B97F4A7C15) & _MASK
    state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
    return ((state ^ state >> 31) >> 11) / 2**53


def candidates(logits: Scores, temperature: float, top_k: int, top_p: float, min_p: float) -> tuple[Tokens, Scores]:
    """The tokens that sampling may pick, ascending and never none, with their unnormalised probabilities."""
    tokens = None
    if 0 < top_k < len(logits):
        tokens = best_indices(logits, top_k)
        logits = logits[tokens]
    with np.errstate(over="ignore"):  # a tiny temperature sends every score but the best to -inf
        weights = np.exp((logits - logits.max()) / max(temperature, 1e-30))
    kept = _top_p(weights, top_p) if top_p < 1 else None
    if min_p > 0:
        kept = np.flatnonzero(weights >= min_p) if kept is None else kept[weights[kept] >= min_p]
    if kept is None:
        return np.arange(len(weights)) if tokens is None else tokens, weights
    return kept if tokens is None else tokens[kept], weights[kept]


def draw(weights: Scores, uniform: float, block: int = 256) -> int:
    """Inverts the distribution function, block by block: a running sum over a whole vocabulary is slow."""
    if len(weights) <= block:
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted(min(uniform, _BELOW_ONE) * running[-1], side="right"))
    sums = np.add.reduceat(weights, np.arange(0, len(weights), block), dtype=np.float64)
    ends = sums.cumsum()
    point = uniform * ends[-1]
    index = int(ends.searchsorted(point, side="right"))
    share = max((point - (ends[index] - sums[index])) / sums[index], 0)
    return index * block + draw(weights[index * block : (index + 1) * block], share, block)


def best_indices(scores: Scores, k: int) -> Tokens:
    """The indices of the k best scores, and of any that tie with the last of them."""
    # The k-th best of many groups' maxima is a floor for the k-th best score, and few scores reach it.
    groups = min(len(scores), max(4 * k, 1024))
    maxima = scores[: len(scores) // groups * groups].reshape(-1, groups).max(axis=0)
    maxima.partition(-k)
    (indices,) = (scores >= maxima[-k]).nonzero()
    scores = scores[indices]
    best: Tokens = indices[scores >= np.sort(scores)[-k]]
    return best


def _top_p(weights: Scores, p: float) -> Tokens:
    """The indices left after dropping the lightest weights, up to a share of 1 - p."""
    total = float(weights.sum(dtype=np.float64))
    droppable = (1 - p) * total
    # Weights under the floor cannot add up to `droppable`, so they go without being sorted.
    floor = min(droppable / len(weights), 1.0)
    (indices,) = (weights >= floor).nonzero()
    weights = weights[indices]
    ascending = np.sort(weights)
    running = ascending.cumsum(dtype=np.float64)
    dropped = min(int(running.searchsorted(droppable - (total - running[-1]), side="right")), len(indices) - 1)
    lightest = ascending[dropped]
    keep = weights >= lightest
    tied = dropped - int(ascending.searchsorted(lightest))
    if tied:
        keep[np.flatnonzero(weights == lightest)[:tied]] = False
    kept: Tokens = indices[keep]
    return kept


def _completing_ngrams(history: list[int], size: int) -> list[int]:
    """The tokens that would repeat a run of `size` tokens."""
    if len(history) < size:
        return []
    runs = np.lib.stride_tricks.sliding_window_view(np.array(history), size)
    return list(set(runs[(runs[:, :-1] == runs[-1, 1:]).all(axis=1), -1].tolist()))
