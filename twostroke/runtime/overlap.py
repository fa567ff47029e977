"""Keeps a GPU busy: a decode step is launched before the last one's tokens have reached the host."""

from collections.abc import Callable
from typing import NamedTuple

from twostroke.runtime.batch import Batch, LaunchingBackend
from twostroke.runtime.requests.base import Work
from twostroke.runtime.sampling import Choice
from twostroke.runtime.scheduler import Scheduler


class Launched(NamedTuple):
    """A step that decodes one token for each request, in the order of its work. Nothing of it is committed yet."""

    work: Work
    wait: Callable[[], list[int]]


def launch(backend: LaunchingBackend, work: Work) -> Launched | None:
    """Starts a scheduled step, if all that it gives is one token for each request."""
    for chunks in work.values():
        if not all(len(chunk.token_ids) == len(chunk.logit_indices) == 1 for chunk in chunks.values()):
            return None
    return _launch(backend, work, [request.choice() for request in work], sources=[])


def launch_next(backend: LaunchingBackend, scheduler: Scheduler, last: Launched) -> Launched | None:
    """Starts the step after one that is still running, if the scheduler would have nothing to decide.

    A request that turns out to have ended leaves a row that nobody reads. That row writes to a page and a slot which
    were its own, and before any later step does.
    """
    rows = {request: row for row, request in enumerate(last.work) if not request.done}
    if not scheduler.is_steady([request.group for request in rows]):
        return None
    going_on = [request for request in rows if request.group.has_room_for_a_token]
    sequences = [request.group.sequences[0] for request in going_on]
    if not sequences or not scheduler.extend(sequences, backend.reserve):
        return None
    work = {}
    for request, sequence in zip(going_on, sequences, strict=True):
        work[request] = {sequence: sequence.chunk([0], len(sequence.token_ids), [0])}  # the device has the id
    choices = [request.choice_ahead() for request in going_on]
    return _launch(backend, work, choices, sources=[rows[request] for request in going_on])


def _launch(backend: LaunchingBackend, work: Work, wanted: list[Choice | None], sources: list[int]) -> Launched | None:
    choices = [choice for choice in wanted if choice and backend.can_choose(choice)]
    if len(choices) < len(wanted):
        return None
    batch = Batch.pack([chunk for chunks in work.values() for chunk in chunks.values()])
    try:
        return Launched(work, backend.launch(batch, choices, sources))
    except Exception:  # the ordinary step meets it again, and finds the request at fault
        return None
