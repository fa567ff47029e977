"""Finds how a template writes tool calls, from what lies between the made-up words of its renderings."""

import re
from dataclasses import replace

from twostroke.text.replies.format import CallFormat, CallObject, Pairs, ReplyFormat, Spellings
from twostroke.text.replies.learn_reasoning import continues_prompt, past_reasoning
from twostroke.text.replies.marks import ANYTHING, MARK, NUMBER, WORD, before_marks, common_end, common_start
from twostroke.text.replies.probes import ANSWER, KEYS, NAMES, Prober

_STRINGS = ("zqvaluea", "zqvalueb")
_NUMBERS = (90817, 90818)
_JSON_OBJECT = re.compile(rf'\{{\s*"{KEYS[0]}"\s*:\s*"{_STRINGS[0]}"\s*\}}')
_COUNTER = re.compile(r"\b\d+\b")
_ID_FIELD = re.compile(rf',\s*"\w+"\s*:\s*"{WORD}"')
_KEY = re.compile(r'"(\w+)"\s*:')
_UP_TO_NAME = re.compile(r'(?P<opener>.*\{)(?P<fields>[^{}]*)"(?P<key>\w+)"\s*:\s*"', re.DOTALL)
_UP_TO_ARGUMENTS = re.compile(r'"\s*,\s*"(?P<key>\w+)"\s*:\s*')
_HEADER_FIELD = re.compile(rf"({MARK.pattern})\w+ ")


class UnreadableError(Exception):
    """Its message is a clause about the chat template."""


def learn_calls(prober: Prober, found: ReplyFormat) -> CallFormat:
    arguments = {KEYS[0]: _STRINGS[0]}
    rendering = prober.reply(calls=[(NAMES[0], arguments)])
    if not rendering:
        raise UnreadableError(f"fails on a tool call ({prober.error.rstrip('.')})")
    if NAMES[0] not in rendering:
        raise UnreadableError("does not show the assistant's tool calls, so their form is unknown")
    before, after = _around(prober.past_header(rendering), NAMES[0])
    first = past_reasoning(found, before).strip()
    turn_end = prober.reply(ANSWER).partition(ANSWER)[2]
    starts_a_turn = bool(turn_end.strip()) and first.startswith(turn_end.strip())
    if not first or starts_a_turn or not continues_prompt(prober, found, rendering):
        raise UnreadableError("does not write a tool call as the reply to its own prompt")

    pairs = None
    if _JSON_OBJECT.search(after):
        after_name, last = _JSON_OBJECT.split(after, maxsplit=1)
    else:
        arguments = {}
        after_name, pairs, last = _learn_pairs(prober)
    last = last.removesuffix(common_end(last, turn_end))

    two = prober.reply(calls=[(name, arguments) for name in NAMES])
    close = before_marks(last)
    following: Spellings = ()
    if NAMES[1] in two:
        between = _around(two, *NAMES)[1]
        between = between.removeprefix(after_name) if pairs else _JSON_OBJECT.split(between)[-1]
        close = common_start(between, last)
        following = (_counted(between.removeprefix(close)),)
    if pairs and not close.strip():
        raise UnreadableError("does not mark the end of a tool call")
    calls = CallFormat(
        first=_first_spellings(_counted(first), after_name),
        after_name=_after_name_spellings(_counted(after_name)),
        pairs=pairs,
        close=tuple(dict.fromkeys([close, _ID_FIELD.sub("", close)])),  # an id is the caller's, so a model may omit it
        next=following,
        end=last.removeprefix(close),
    )
    return replace(calls, whole=_call_object(calls))


def _call_object(calls: CallFormat) -> CallObject | None:
    """Where the name and the arguments share one JSON object."""
    openers = [_UP_TO_NAME.fullmatch(marker) for marker in (calls.first[0], *calls.next)]
    matches = [opener for opener in openers if opener]
    between = _UP_TO_ARGUMENTS.fullmatch(calls.after_name[0])
    last_fields, has_brace, close = calls.close[0].partition("}")
    if calls.pairs or len(matches) < len(openers) or not between or not has_brace:
        return None
    first, *following = matches
    keys = {"type", "id", first["key"], between["key"], *_KEY.findall(first["fields"] + last_fields)}
    return CallObject(
        first=(first["opener"],),
        next=tuple(each["opener"] for each in following),
        close=close,
        name_key=first["key"],
        arguments_key=between["key"],
        keys=frozenset(keys),
    )


def _learn_pairs(prober: Prober) -> tuple[str, Pairs, str]:
    """What comes after the name, the form of the arguments, and all that comes after them."""
    empty = _around(prober.reply(calls=[(NAMES[0], {})]), NAMES[0])[1]
    _, _, string_open, _, _, after_string = _around_values(prober, _STRINGS)
    _, before_key, value_open, between, _, after_number = _around_values(prober, _NUMBERS)
    after_name = common_start(before_key, empty)
    last = empty.removeprefix(after_name)
    key_open = before_key.removeprefix(after_name)
    value_close = after_number.removesuffix(last)
    separator = between.removeprefix(value_close).removesuffix(key_open)
    quote = after_string.removesuffix(after_number) if after_string != after_number else ""
    if not value_open.strip() or not (quote or value_close.strip()):
        raise UnreadableError("writes a tool call's arguments in a form that cannot be read back")
    backwards = prober.reply(calls=[(NAMES[0], dict.fromkeys(reversed(KEYS), 0))])
    sorts_keys = backwards.find(KEYS[0]) < backwards.find(KEYS[1])
    return after_name, Pairs(key_open, value_open, value_close, separator, string_open, quote, sorts_keys), last


def _around_values(prober: Prober, values: tuple[object, object]) -> list[str]:
    rendering = prober.reply(calls=[(NAMES[0], dict(zip(KEYS, values, strict=True)))])
    return _around(rendering, NAMES[0], KEYS[0], str(values[0]), KEYS[1], str(values[1]))


def _around(text: str, *words: str) -> list[str]:
    """The text before, between and after these words."""
    pieces = []
    for word in words:
        piece, is_there, text = text.partition(word)
        if not is_there:
            raise UnreadableError("writes a tool call in a form that cannot be read back")
        pieces.append(piece)
    return [*pieces, text]


def _counted(marker: str) -> str:
    return _COUNTER.sub(NUMBER, marker)


def _first_spellings(first: str, after_name: str) -> Spellings:
    """Where the name is one field of a header, models also write it after the next field."""
    field = _HEADER_FIELD.match(after_name)
    if field and not MARK.search(first):
        return first, f"{field[1]}{WORD} {first}"
    return (first,)


def _after_name_spellings(after_name: str) -> Spellings:
    """Where a token starts the arguments, what lies between the name and that token varies: an id, or a type."""
    if len(after_name.strip()) > 1 and MARK.match(after_name[-1]):
        only_marks = "".join(ANYTHING + mark for mark in MARK.findall(after_name))
        return after_name, only_marks, ANYTHING + after_name[-1]
    return (after_name,)
