"""Splits a reply's marked text into reasoning, an answer and tool calls, as it arrives.

It decides only from the characters, so its parts are the same however the text is cut. It goes back over no more than
a marker that did not match, and once over what starts as a call inside the reasoning, so its time is linear.
"""

import secrets
import string
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from twostroke.text.replies.arguments import ArgumentReader
from twostroke.text.replies.cursor import Cursor, MalformedError, Reading, is_word
from twostroke.text.replies.format import CallFormat, Expected, Start
from twostroke.text.replies.marks import MARK, stands_out, units


def new_call_id() -> str:
    """Nine letters and digits, since some templates take no other id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id, compare=False)  # for the `tool_call_id` of the message with its result


class Reasoning(NamedTuple):
    text: str


Part = str | Reasoning | ToolCall  # a plain string is of the answer


class ReplyParser:
    def __init__(self, expected: Expected, spell: Callable[[str], str], hidden: Container[str] = ()) -> None:
        """`spell` gives the text of marks inside an argument. The `hidden` marks have no text in an answer."""
        self.has_just_reasoned = False  # whether the last push was in a reasoning block, or held one of its markers
        self._expected = expected
        self._format = expected.format
        self._calls = expected.format.calls if expected.tools else None
        self._spell = spell
        self._hidden = hidden
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._is_reasoning = False
        self._call_mark = expected.format.call_mark
        self._looked_up_to = 0  # for a call, from inside the reasoning
        self._space: list[str] = []  # of the answer: it is dropped if only markers and calls lie on one side of it
        self._has_text = False
        self._has_call = False
        self._trims_start = expected.is_json  # of the answer, as also after any marker
        self._reading = self._reply()

    @property
    def has_all_calls(self) -> bool:
        return self._has_call and (self._expected.is_one_call or self._format.holds_one_call)

    def push(self, text: str, last: bool) -> list[Part]:
        """The parts that this text makes final."""
        self._cursor.characters += text
        self._cursor.has_ended = last
        self.has_just_reasoned = self._is_reasoning
        self._parts = []
        next(self._reading, None)
        return self._parts

    def _reply(self) -> Reading[None]:
        start = self._expected.start
        if start in (Start.REASONING, Start.MID_REASONING):
            yield from self._reasoning(has_text=start is Start.MID_REASONING)
        if start is not Start.MID_ANSWER:
            yield from self._opening()
        yield from self._answer()
        if self._space and not self._has_call:
            self._say("")

    def _opening(self) -> Reading[None]:
        """Reasoning blocks, and the marker before an answer."""
        cursor = self._cursor
        while self._format.reasoning_close:
            if (yield from cursor.take(self._format.reasoning_open)):
                yield from self._reasoning(has_text=False)
            elif (yield from cursor.take(self._format.reasoning_close)):
                self._trims_start = True
            else:
                break
        if (yield from cursor.take_any(self._format.answer_open)):
            self._trims_start = True

    def _reasoning(self, has_text: bool) -> Reading[None]:
        cursor = self._cursor
        self._is_reasoning = True
        self._trims_start = True
        self.has_just_reasoned = True
        while True:
            space = yield from cursor.skip_space()
            if (yield from cursor.take_exactly(self._format.reasoning_close)) or not (yield from cursor.peek()):
                break
            if self._calls and (yield from self._ends_reasoning(self._calls)):
                break
            character = yield from cursor.advance()
            self._parts.append(Reasoning(space + character if has_text else character))
            has_text = True
        self._is_reasoning = False

    def _ends_reasoning(self, calls: CallFormat) -> Reading[bool]:
        """Whether a whole call starts here, with its own token. A model may leave the reasoning's closer out."""
        cursor = self._cursor
        start = cursor.position
        if start < self._looked_up_to or cursor.characters[start] != self._call_mark:
            return False
        self._is_reasoning = False
        self.has_just_reasoned = bool(self._parts)
        is_call = False
        with suppress(MalformedError):
            yield from cursor.need(*(calls.whole or calls).first)
            call = yield from self._call(calls)
            is_inside = self._format.reasoning_close not in cursor.since(start)
            is_call = is_inside and self._expected.allows(call.name, call.arguments)
        self._looked_up_to = cursor.position
        cursor.position = start
        if not is_call:
            self._is_reasoning = True
            self.has_just_reasoned = True
        return is_call

    def _answer(self) -> Reading[None]:
        cursor = self._cursor
        closers = self._format.answer_close
        firsts = {marker.lstrip()[0] for marker in (*closers, *(self._calls.first if self._calls else ()))}
        while not self.has_all_calls:
            character = yield from cursor.peek()
            if not character:
                return
            if character in firsts and self._calls and (yield from self._some_calls(self._calls)):
                continue
            is_in_document = self._expected.is_json and not MARK.match(character)
            if character in firsts and not is_in_document and (yield from cursor.take_any(closers)):
                yield from self._opening()
                continue
            cursor.position += 1
            is_blank = character.isspace() or character in self._hidden
            if is_blank and (self._calls or not self._has_text):
                self._space.append(character)
            else:
                self._say(character)

    def _say(self, text: str) -> None:
        if self._has_text or not (self._trims_start or self._has_call):
            text = "".join(self._space) + text
        self._space.clear()
        self._has_text = True
        self._parts.append(text)

    def _some_calls(self, calls: CallFormat) -> Reading[bool]:
        """Reads the calls that start here, if any do. What is not a call to an offered tool goes to the answer."""
        cursor = self._cursor
        start = cursor.position
        markers = calls.whole or calls
        openers = markers.first
        if self._has_text:
            openers = () if self._expected.is_json else tuple(filter(stands_out, openers))
        if not (yield from cursor.take_any(openers)):
            return False
        while True:
            try:
                call = yield from self._call(calls)
            except MalformedError:
                self._say(cursor.since(start))
                if not MARK.search(calls.first[0]):  # we may be inside a string now, where such a marker is only text
                    self._calls = None
                return True
            is_offered = self._expected.allows(call.name, call.arguments)
            if is_offered:
                self._parts.append(call)
                self._has_call = True
            else:
                self._say(cursor.since(start))
            start = cursor.position
            if self.has_all_calls:
                return True
            if not (yield from cursor.take_any(markers.next)):
                break
        for unit in units(calls.end):
            if not (yield from cursor.take(unit)):
                break
        if not is_offered:
            self._say(cursor.since(start))
        return True

    def _call(self, calls: CallFormat) -> Reading[ToolCall]:
        cursor = self._cursor
        reader = ArgumentReader(cursor, calls, self._spell)
        if calls.whole:
            name, arguments = yield from reader.read_object(calls.whole)
            return ToolCall(name, arguments)
        yield from cursor.skip_space()
        name = yield from cursor.read_while(is_word)
        yield from cursor.need(*calls.after_name)
        schema = self._expected.tools.get(name, {})
        arguments = yield from reader.read(schema)
        return ToolCall(name, arguments)
