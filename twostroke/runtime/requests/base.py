"""What the core knows of a request."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from twostroke.runtime.batch import Chunk
from twostroke.runtime.events import Ready, Reply
from twostroke.runtime.sampling import Choice, Scores
from twostroke.runtime.scheduler import Scheduler
from twostroke.runtime.sequences import Group, TokenSequence
from twostroke.runtime.speculation import Guesser, Question

Logits = dict[TokenSequence, Scores]  # [rows, vocab] for each sequence that got any in a step, valid until the next


class Request(ABC):
    """Its caller makes it. From when it is submitted until it is Ready, only the worker touches it."""

    guesser: Guesser | None = None

    def __init__(self, group: Group) -> None:
        self.group = group
        self.done = False
        self.replies: list[Reply] = []  # that the core has not taken yet
        self.post: Callable[[Reply], object] = lambda _: None  # to its caller's queue

    @abstractmethod
    def advance(self, logits: Logits, scheduler: Scheduler) -> None: ...

    def choice(self) -> Choice | None:
        """How to choose its next token, if that token is all that it needs. The backend may then keep the logits."""
        return None

    def choice_ahead(self) -> Choice | None:
        """The choice after that one, if it can be made without knowing the token between."""
        return None

    def accept(self, token: int) -> None:
        """Takes the result of `choice`, in place of `advance`."""
        raise NotImplementedError

    def question(self) -> Question:
        """What to ask its guesser."""
        raise NotImplementedError

    def finish(self, reply: Ready | BaseException | None = None) -> None:
        self.done = True
        self.replies.append(Ready() if reply is None else reply)


Work = dict[Request, dict[TokenSequence, Chunk]]  # of one step
