"""Token choice, with transformers' processors in transformers' order."""

import math

import numpy as np
from numpy.typing import NDArray

from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime.options import Options

Scores = NDArray[np.float32]
Tokens = NDArray[np.intp]


class TokenChooser:
    """Holds one request's random state, so that its tokens do not depend on its neighbours in a batch."""

    def __init__(self, options: Options, prompt_length: int, final_length: int) -> None:
        self._options = options
        self._prompt_length = prompt_length
        self._final_length = final_length
        new_tokens = options.min_new_tokens
        self._min_length = options.min_length if new_tokens is None else prompt_length + new_tokens
        self._random = np.random.default_rng(options.seed) if options.do_sample else None

    def choose(self, logits: Scores, token_ids: list[int]) -> int:
        """The token after `token_ids`, from its [vocab] logits, which are overwritten."""
        options = self._options
        self._constrain(logits, token_ids)
        best = int(logits.argmax())
        score = float(logits[best])  # argmax finds a NaN, if there is one
        if score == -math.inf:
            raise RequestError("the options leave no token to choose. Suppress fewer, or lower repetition_penalty.")
        check_finite(score)
        if self._random is None:
            return best
        tokens, weights = candidates(logits, options.temperature, options.top_k, options.top_p, options.min_p)
        return int(tokens[draw(weights, self._random.random())])

    def _constrain(self, logits: Scores, token_ids: list[int]) -> None:
        options, length = self._options, len(token_ids)
        if options.repetition_penalty != 1:
            seen = np.array(token_ids)
            scores = logits[seen]
            logits[seen] = np.where(
                scores < 0, scores * options.repetition_penalty, scores / options.repetition_penalty
            )
        if length < self._min_length:
            for token in options.end_tokens:
                logits[token] = -math.inf
        forces_start = options.forced_bos_token_id is not None
        if forces_start and length == 1:
            _force(logits, options.forced_bos_token_id)
        if options.forced_eos_token_id is not None and length == self._final_length - 1:
            _force(logits, options.forced_eos_token_id)
        if options.suppress_tokens:
            logits[options.suppress_tokens] = -np.inf
        if options.begin_suppress_tokens and length == max(self._prompt_length, 2 if forces_start else 1):
            logits[options.begin_suppress_tokens] = -np.inf


def check_finite(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise TwostrokeError(
            "the model gave NaN or infinite logits. Run `twostroke parity` to see whether the bundle is damaged; "
            "if it is fp16, export it as bf16 or fp32."
        )


def candidates(logits: Scores, temperature: float, top_k: int, top_p: float, min_p: float) -> tuple[Tokens, Scores]:
    """The tokens that sampling may pick, ascending and never none, with their unnormalised probabilities."""
    tokens = None
    if 0 < top_k < len(logits):
        tokens = _top_k(logits, top_k)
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
    sums = np.add.reduceat(weights, np.arange(0, len(weights), block)).astype(np.float64)
    ends = sums.cumsum()
    point = uniform * ends[-1]
    index = int(ends.searchsorted(point, side="right"))
    share = np.clip((point - (ends[index] - sums[index])) / sums[index], 0, 1 - 2**-50)
    running = weights[index * block : (index + 1) * block].cumsum(dtype=np.float64)
    return index * block + int(running.searchsorted(share * running[-1], side="right"))


def _top_k(scores: Scores, k: int) -> Tokens:
    """The indices of the k best scores, and of any that tie with the last of them."""
    # The k-th best of many groups' maxima is a floor for the k-th best score, and few scores reach it.
    groups = min(len(scores), max(4 * k, 1024))
    maxima = scores[: len(scores) // groups * groups].reshape(-1, groups).max(axis=0)
    indices = np.flatnonzero(scores >= np.partition(maxima, -k)[-k])
    scores = scores[indices]
    return indices[np.flatnonzero(scores >= np.partition(scores, -k)[-k])]


def _top_p(weights: Scores, p: float) -> Tokens:
    """The indices left after dropping the lightest weights, up to a share of 1 - p."""
    total = float(weights.sum())
    droppable = (1 - p) * total
    # Weights under the floor cannot add up to `droppable`, so they go without being sorted.
    floor = min(droppable / len(weights), 1.0)
    indices = np.flatnonzero(weights >= floor)
    weights = weights[indices]
    ascending = np.sort(weights)
    running = ascending.cumsum(dtype=np.float64)
    dropped = min(int(running.searchsorted(droppable - (total - running[-1]), side="right")), len(indices) - 1)
    lightest = ascending[dropped]
    keep = weights >= lightest
    if tied := dropped - int(ascending.searchsorted(lightest)):
        keep[np.flatnonzero(weights == lightest)[:tied]] = False
    return indices[np.flatnonzero(keep)]


def _force(logits: Scores, tokens: int | list[int] | None) -> None:
    logits[:] = -np.inf
    logits[tokens] = 0
