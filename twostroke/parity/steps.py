"""Teacher forcing: the forward passes that take a bundle through the reference's sequences."""

from itertools import pairwise, zip_longest
from typing import NamedTuple

from twostroke.bundle.reference import Case
from twostroke.runtime.batch import Limits

_LONGEST_CHUNK = 256


class Span(NamedTuple):
    """The tokens of one case that one step feeds."""

    case: int
    start: int
    stop: int


def plan_steps(cases: list[Case], limits: Limits) -> list[list[Span]]:
    """Each case joins a step after the one before it, so that fresh prompts run beside cached ones and decoding."""
    lanes: list[list[Span | None]] = [[None] * lane for lane in range(limits.max_batch)]
    for index, case in enumerate(cases):
        prompt = case.prompt_length
        cuts = {*range(0, prompt, _LONGEST_CHUNK), 2 * prompt // 3, *range(prompt - 1, len(case.token_ids) + 1)}
        spans = pairwise(sorted({min(cut, limits.max_length) for cut in cuts}))
        lanes[index % limits.max_batch] += [Span(index, start, stop) for start, stop in spans]
    return [step for spans in zip_longest(*lanes) if (step := [span for span in spans if span])]


def compared_tokens(case: Case, span: Span) -> list[int]:
    return [int(token) for token in case.logit_indices if span.start <= token < span.stop]


def row_name(case: int, token: int) -> str:
    return f"sequence {case}, token {token}"
