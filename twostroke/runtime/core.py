"""The one loop's step: schedule, run, record. It has no thread and no lock, and one worker owns it."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from operator import itemgetter

from twostroke.errors import RequestError, TwostrokeError
from twostroke.runtime import overlap
from twostroke.runtime.backends.gpu import DeviceLostError
from twostroke.runtime.batch import Backend, Batch, LaunchingBackend, Limits
from twostroke.runtime.events import Reply
from twostroke.runtime.requests.base import Request, Work
from twostroke.runtime.sampling import Choice
from twostroke.runtime.scheduler import Scheduler
from twostroke.runtime.sequences import Group
from twostroke.runtime.speculation import Guesser

_NO_MEMORY = "there is no memory left for this request. Ask for less, or lower max_batch."


class Core:
    def __init__(self, backend: Backend, limits: Limits) -> None:
        self.backend = backend
        self.scheduler = Scheduler(backend.capacity, limits, backend.keeps_idle_pages)
        self.requests: dict[Group, Request] = {}
        self.is_idle = True  # whether the last step found nothing to do
        self._launcher = backend if isinstance(backend, LaunchingBackend) else None
        self._launched: overlap.Launched | None = None
        self._failures = 0
        self._replies: list[tuple[Request, Reply]] = []

    def add(self, request: Request) -> None:
        if not self.requests:  # memory may have been freed since it was last short
            self.scheduler.lift_shortage()
        self.requests[request.group] = request
        self._attempt(request, partial(self.scheduler.add, request.group))

    def drive(self, request: Request, change: Callable[[Scheduler], None]) -> None:
        """Lets a request's caller change it between steps."""
        if request.done:
            self._replies.append((request, RequestError("the request has ended.")))
        else:
            self._attempt(request, partial(change, self.scheduler))

    def abort(self, request: Request, error: BaseException) -> None:
        if request.group in self.requests:
            self._attempt(request, partial(request.finish, error))

    def step(self) -> list[tuple[Request, Reply]]:
        """Advances every running request. Returns all that they have had to say since the last step."""
        if self._launcher and self._launched:
            last = self._launched
            self._launched = overlap.launch_next(self._launcher, self.scheduler, last)
            self._land(last)
        else:
            self._step_in_turn()
        return self.take_replies()

    def take_replies(self) -> list[tuple[Request, Reply]]:
        replies = self._replies
        self._replies = []
        return replies

    def _step_in_turn(self) -> None:
        step = self.scheduler.schedule(self.backend.reserve)
        for group, copies in groupby(step.copies, key=itemgetter(0)):
            try:
                self.backend.copy_pages([copy for _, copy in copies])
            except Exception as error:
                self._fail(self.requests.get(group), error)
        work = {self.requests[group]: chunks for group, chunks in step.chunks.items() if group in self.requests}
        if work and self._launcher:
            self._launched = overlap.launch(self._launcher, work)
        if work and not self._launched:
            self._guess(self._advance(work))
        if not step.chunks:
            self._end_stalemate()
        self.is_idle = not step.chunks and not self.scheduler.may_have_work

    def _end_stalemate(self) -> None:
        stuck = self.scheduler.stuck()
        pages = self.scheduler.pages
        if stuck and pages.usable < pages.page_count and self.backend.reserve(pages.usable + 1) > pages.usable:
            self.scheduler.lift_shortage()
            return
        for group in stuck:
            self.abort(self.requests[group], TwostrokeError(_NO_MEMORY))

    def _land(self, launched: overlap.Launched) -> None:
        try:
            tokens = launched.wait()
        except Exception as error:  # the device's, and no one request's
            self._launched = None
            for request in launched.work:
                self._fail(request, error)
            return
        for (request, chunks), token in zip(launched.work.items(), tokens, strict=True):
            if not request.done:
                self.scheduler.commit(request.group, chunks)
                self._attempt(request, partial(request.accept, token))

    def _advance(self, work: Work) -> list[Request]:
        """Returns the requests that got logits or a token."""
        try:
            deliveries = self._run(work)
        except Exception as error:
            if len(work) > 1:
                return self._advance_apart(work)
            self._fail(next(iter(work)), error)
            return []
        for request, chunks in work.items():
            self.scheduler.commit(request.group, chunks)
        for request, deliver in deliveries.items():
            self._attempt(request, deliver)
        return list(deliveries)

    def _advance_apart(self, work: Work) -> list[Request]:
        """After a failed pass, which committed nothing. Each request tries again alone, so only one at fault fails."""
        advanced = []
        failures = self._failures
        for request, chunks in work.items():
            if self._failures == failures:
                advanced += self._advance({request: chunks})
            elif request.group in self.scheduler.running and not request.group.sequences[0].cached:
                self.scheduler.set_aside(request.group)  # its pages lie past the failed one's. It will get others.
        return advanced

    def _run(self, work: Work) -> dict[Request, Callable[[], None]]:
        """One forward pass. The requests that need only a token go first, and the backend chooses it."""
        choices: dict[Request, Choice] = {}
        for request, chunks in work.items():
            choice = request.choice() if any(chunk.logit_indices for chunk in chunks.values()) else None
            if choice and self.backend.can_choose(choice):
                choices[request] = choice
        others = [request for request in work if request not in choices]
        batch = Batch.pack([chunk for request in (*choices, *others) for chunk in work[request].values()])
        tokens, rows = self.backend.run(batch, list(choices.values()))

        deliveries: dict[Request, Callable[[], None]] = {}
        for request, token in zip(choices, tokens, strict=True):
            deliveries[request] = partial(request.accept, token)
        for request in others:
            logits = {}
            for sequence, chunk in work[request].items():
                if chunk.logit_indices:
                    logits[sequence] = rows[: len(chunk.logit_indices)]
                    rows = rows[len(chunk.logit_indices) :]
            if logits:
                deliveries[request] = partial(request.advance, logits, self.scheduler)
        return deliveries

    def _guess(self, advanced: list[Request]) -> None:
        """Speculative decoding: each guesser answers all of its requests at once."""
        askers: dict[Guesser, list[Request]] = {}
        for request in advanced:
            if request.guesser and not request.done:
                askers.setdefault(request.guesser, []).append(request)
        for guesser, requests in askers.items():
            self._ask(guesser, requests)

    def _ask(self, guesser: Guesser, requests: list[Request]) -> None:
        questions = [request.question() for request in requests]
        try:
            answers = guesser.guess(questions)
        except Exception as error:
            if len(requests) == 1:
                self.abort(requests[0], error)
            else:  # to find the one at fault
                for request in requests:
                    self._ask(guesser, [request])
            return
        for question, guesses in zip(questions, answers, strict=True):
            question.token_ids.extend(guesses)

    def _fail(self, request: Request | None, error: Exception) -> None:
        """For a failure in the backend, whose memory may be short. The pages that it has are then used first."""
        if isinstance(error, DeviceLostError):  # it ends the worker, which tells every caller
            raise error
        self._failures += 1
        if request is not None:
            self.scheduler.release(request.group)
            self.scheduler.forget_idle()
            self.abort(request, error)

    def _attempt(self, request: Request, action: Callable[[], None]) -> None:
        """Whatever it raises is that request's alone, and goes to its caller."""
        try:
            action()
        except BaseException as error:  # a caller's own function may raise anything
            request.finish(error)
        for reply in request.replies:
            if isinstance(reply, MemoryError):
                reply = TwostrokeError(_NO_MEMORY)
            self._replies.append((request, reply))
        request.replies.clear()
        if request.done:
            self.scheduler.release(request.group)
            del self.requests[request.group]
