"""Cuts a decoder's reference sequences into the steps of a trial."""

from collections import deque
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from twostroke.bundle import names
from twostroke.bundle.manifest import Bundle
from twostroke.bundle.reference import Case, Reference
from twostroke.checker.figures import MASK_TOLERANCE
from twostroke.checker.tolerances import tolerances
from twostroke.runtime.backends.tensorrt.spec import CheckPlan
from twostroke.runtime.batch import Limits

_MOST_LANES = 8


class Span(NamedTuple):
    """The tokens of one case that one step feeds."""

    case: int
    start: int
    stop: int


def row_name(case: int, token: int) -> str:
    return f"sequence {case}, token {token}"


def trial_limits(cases: list[Case], engine_limits: Limits | None) -> Limits:
    max_batch = min(len(cases), _MOST_LANES)
    max_length = max(len(case.token_ids) for case in cases)
    if engine_limits is None:
        return Limits(max_batch, max_length)
    return replace(
        engine_limits,
        max_batch=min(max_batch, engine_limits.max_batch),
        max_length=min(max_length, engine_limits.max_length),
    )


def plan_for_cpp(bundle: Bundle, engine_limits: Limits) -> CheckPlan:
    """The trial of a decoder's engines, for a host that has no Python to plan it."""
    reference = Reference.load(bundle.file(names.REFERENCE))
    limits = trial_limits(reference.cases, engine_limits)
    allowed = tolerances(reference.torch_errors, bundle.manifest.quantization, rounds_its_own_way=True)
    by_row = [
        [allowed.of(row_name(index, token)) for token in case.logit_indices]
        for index, case in enumerate(reference.cases)
    ]
    return CheckPlan(limits.max_batch, plan_steps(reference.cases, limits), by_row, MASK_TOLERANCE, allowed.mean)


def plan_steps(cases: list[Case], limits: Limits) -> list[list[Span]]:
    """Each case joins a step after the one before it, so that fresh prompts run beside cached ones and decoding."""
    lanes = [deque[Span]() for _ in range(limits.max_batch)]
    for index, case in enumerate(cases):
        lanes[index % limits.max_batch] += [Span(index, start, stop) for start, stop in pairwise(_cuts(case, limits))]
    steps: list[list[Span]] = []
    while any(lanes):
        step = []
        room = limits.step_tokens
        for lane in filter(None, lanes[: len(steps) + 1]):
            tokens = lane[0].stop - lane[0].start
            prompt_tokens = tokens if tokens > 1 else 0  # a step has room for one more token of each sequence
            if prompt_tokens <= room:
                room -= prompt_tokens
                step.append(lane.popleft())
        steps.append(step)
    return steps


def _cuts(case: Case, limits: Limits) -> list[int]:
    """Where its chunks begin and end: the prompt in full steps, or in two if it fills none, then a token at a time."""
    rows = [int(row) for row in case.logit_indices if row < limits.max_length]
    first_decoded = min(int(case.prompt_length) - 1, rows[-1])  # so that a case which is cut short still decodes
    if first_decoded >= limits.step_tokens:
        chunks = list(range(0, first_decoded, limits.step_tokens))
    else:
        chunks = [0, 2 * (first_decoded + 1) // 3]
    return sorted({*chunks, *range(first_decoded, rows[-1] + 2)})
