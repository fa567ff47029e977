"""A reply's format as a grammar in llguidance's dialect of Lark, for a reply that must be a call or a JSON document."""

import json
import re
from collections.abc import Collection

from twostroke.errors import RequestError
from twostroke.text.replies.format import CallFormat, Expected, Start
from twostroke.text.replies.lark import Lark
from twostroke.text.replies.marks import MARK
from twostroke.text.replies.pair_grammar import PairGrammar
from twostroke.text.schemas import Schema, constraints, lists_its_keys

_JSON_START = re.compile(r'[{\["\d-]|true|false|null')
_PLAIN_OBJECT = {"type", "properties", "required"}


def reply_grammar(expected: Expected, answer: object, end_tokens: Collection[int]) -> str:
    """`answer` is the schema of the answer."""
    found = expected.format
    lark = Lark(found.marks)
    bodies = []
    if not expected.needs_call:
        opener = found.answer_open[0] if found.answer_open and expected.start is not Start.MID_ANSWER else ""
        bodies.append(f"{lark.marker(opener)} {lark.json(answer)}")
    if found.calls and expected.tools:
        if not expected.needs_call and not found.answer_open and _JSON_START.match(found.calls.first[0]):
            raise RequestError(
                "json_schema cannot be combined with tools here: this chat template's calls start as JSON does. "
                'Pass tool_choice="none" or "required", or leave json_schema out.'
            )
        bodies.append(_calls(lark, expected, found.calls, end_tokens))
    body = lark.one_of(bodies)

    space = lark.terminal(r"/[ \n]{1,3}/") + "?"
    if expected.start in (Start.REASONING, Start.MID_REASONING):
        return lark.finish(f"{lark.text_up_to(found.reasoning_close)} {space} {body}")
    if expected.start is Start.FRESH and found.reasoning_close:
        reasoning = f"{lark.marker(found.reasoning_open)} {lark.text_up_to(found.reasoning_close)} {space}"
        return lark.finish(f"{space} ({reasoning})? {body}")
    return lark.finish(f"{space} {body}")


def _calls(lark: Lark, expected: Expected, calls: CallFormat, end_tokens: Collection[int]) -> str:
    each_tool = []
    for name, schema in expected.tools.items():
        try:
            arguments = _arguments(lark, calls, _closed(schema))
        except RequestError as error:
            raise RequestError(f"the arguments of the tool {name} cannot be enforced: {error}") from None
        each_tool.append(f"{json.dumps(name)} {lark.marker(calls.after_name[0])} {arguments}")
    call = lark.one_of([f"{lark.one_of(each_tool)} {lark.marker(calls.close[0])}"])
    first = f"{lark.marker(calls.first[0])} {call}"
    if expected.is_one_call:
        return first
    more = f"({lark.marker(calls.next[0])} {call})*" if calls.next else ""
    end = calls.end
    for match in reversed(list(MARK.finditer(end))):  # any end token will do, and the document itself allows those
        if expected.format.marks.token(match[0]) in end_tokens:
            end = end[: match.start()]
    return f"{first} {more} {lark.marker(end.rstrip())}"


def _arguments(lark: Lark, calls: CallFormat, schema: Schema) -> str:
    if schema["type"] != "object":
        raise RequestError('its parameters must have the type "object".')
    return PairGrammar(lark, calls.pairs, schema).arguments() if calls.pairs else lark.json(schema)


def _closed(schema: Schema) -> Schema:
    """JSON Schema allows keys that it does not list, and a function seldom does."""
    schema = {"type": "object"} | schema
    if lists_its_keys(schema) and _PLAIN_OBJECT.issuperset(constraints(schema)):
        return schema | {"additionalProperties": False}
    return schema
