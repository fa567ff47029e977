"""How a model writes a reply. Every string here is marked text, and an empty one means that there is no such marker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from twostroke.text.replies.marks import MARK, Marks

Spellings = tuple[str, ...]  # of one marker: the template's own first, and then others that are read too
Tools = dict[str, dict[str, Any]]  # the schema of each tool's arguments, by its name
Checks = dict[str, Callable[[dict[str, Any]], bool]]  # whether arguments fit, by the name of each strict tool


class Start(Enum):
    """Where the prompt leaves the reply."""

    FRESH = auto()  # the model may open a reasoning block
    REASONING = auto()  # the prompt has opened one
    AFTER_REASONING = auto()  # the prompt has closed one
    MID_REASONING = auto()  # the last message is continued
    MID_ANSWER = auto()


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one: key_open, a key, value_open, a value, value_close."""

    key_open: str
    value_open: str
    value_close: str
    separator: str
    string_open: str  # in place of value_open, before a string that has no quotes
    quote: str  # around a string. With none, a string is all the text up to value_close.
    sorts_keys: bool


@dataclass(frozen=True)
class CallObject:
    """A call that is one JSON object, which is read by its keys. Here `first` and `next` end with its opening brace."""

    first: Spellings
    next: Spellings
    close: str  # after its closing brace
    name_key: str
    arguments_key: str
    keys: frozenset[str]  # all that it may have


@dataclass(frozen=True)
class CallFormat:
    """`first`, a name, `after_name`, arguments and `close`. Then the same after each `next`, and at last `end`."""

    first: Spellings
    after_name: Spellings
    pairs: Pairs | None  # None for a JSON object
    close: Spellings
    next: Spellings  # empty if the template shows only one call
    end: str
    whole: CallObject | None = None


@dataclass(frozen=True)
class ReplyFormat:
    marks: Marks
    reasoning_open: str = ""
    reasoning_close: str = ""
    answer_open: Spellings = ()
    answer_close: Spellings = ()
    calls: CallFormat | None = None
    why_no_calls: str = ""
    holds_one_call: bool = False  # the template refuses a message's other calls, or leaves them out
    holds_one_text: bool = False  # beside a call it takes reasoning, but not content as well

    @property
    def call_mark(self) -> str:
        """The mark that starts a call, if there is one that starts nothing else."""
        first = self.calls.first[0][0] if self.calls else ""
        others = "".join([self.reasoning_open, self.reasoning_close, *self.answer_open, *self.answer_close])
        return first if MARK.match(first) and first not in others else ""

    def start_after(self, prompt: str) -> Start:
        prompt = prompt.rstrip()
        if not self.reasoning_close:
            return Start.FRESH
        if prompt.endswith(self.reasoning_open):
            return Start.REASONING
        closes_any_message = self.reasoning_close in self.answer_close  # the user's too, so it ends every prompt
        if prompt.endswith(self.reasoning_close) and not closes_any_message:
            return Start.AFTER_REASONING
        return Start.FRESH


@dataclass(frozen=True)
class Expected:
    """What one request's reply may hold."""

    format: ReplyFormat
    start: Start
    tools: Tools = field(default_factory=dict)  # those that may be called
    needs_call: bool = False
    is_one_call: bool = False  # the reply ends with its first call
    is_json: bool = False  # the answer is a JSON document
    checks: Checks = field(default_factory=dict)

    def allows(self, name: str, arguments: dict[str, Any]) -> bool:
        if name in self.checks:
            return self.checks[name](arguments)
        return name in self.tools
