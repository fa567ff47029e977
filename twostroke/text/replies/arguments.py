"""Reads a tool call's arguments: a JSON object, or pairs of a key and a value."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from twostroke.text.replies.argument_types import ArgumentTypes
from twostroke.text.replies.cursor import Cursor, MalformedError, Reading, is_word
from twostroke.text.replies.format import CallFormat, CallObject, Pairs
from twostroke.text.replies.marks import MARK, stands_out
from twostroke.text.schemas import Schema, is_of_type, type_of
from twostroke.text.values import DEEPEST

PLAIN_QUOTES = ('"', "'")  # a backslash escapes in these, and in no other
_NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class ArgumentReader:
    def __init__(self, cursor: Cursor, calls: CallFormat, spell: Callable[[str], str]) -> None:
        self._cursor = cursor
        self._calls = calls
        self._spell = spell  # turns the marks inside a string into their text

    def read(self, schema: Schema) -> Reading[dict[str, Any]]:
        """Up to the end of the call."""
        if self._calls.pairs:
            return (yield from self._pairs(self._calls.pairs, schema))
        arguments = yield from self._literal(self._cursor, is_json=True)
        if not isinstance(arguments, dict):
            raise MalformedError
        yield from self._cursor.need(*self._calls.close)
        return arguments

    def read_object(self, whole: CallObject) -> Reading[tuple[str, dict[str, Any]]]:
        """A name and arguments, from just after the opening brace up to the end of the call."""
        cursor = self._cursor
        if not (yield from cursor.sees(f'"{key}"' for key in whole.keys)):  # so other JSON is not held back
            raise MalformedError
        cursor.position -= 1
        fields = yield from self._literal(cursor, is_json=True)
        assert isinstance(fields, dict)
        name = fields.get(whole.name_key)
        # With no marker before it, an object with only a name is as likely to be an answer.
        arguments = fields.get(whole.arguments_key, {} if stands_out(whole.first[0]) else None)
        has_known_keys = whole.keys.issuperset(fields) and fields.get("type", "function") == "function"
        if not has_known_keys or not isinstance(name, str) or not isinstance(arguments, dict):
            raise MalformedError
        yield from cursor.need(whole.close)
        return name, arguments

    def _pairs(self, pairs: Pairs, schema: Schema) -> Reading[dict[str, Any]]:
        cursor = self._cursor
        arguments: dict[str, Any] = {}
        while not (yield from cursor.take_any(self._calls.close)):
            yield from cursor.need(pairs.separator + pairs.key_open if arguments else pairs.key_open)
            yield from cursor.skip_space()
            key = (yield from cursor.read_while(lambda character: fits_key(character, pairs))).strip()
            if not key or key in arguments:
                raise MalformedError
            if pairs.quote:
                yield from cursor.need(pairs.value_open)
                arguments[key] = yield from self._literal(cursor, quote=pairs.quote)
                yield from cursor.need(pairs.value_close)
            else:
                arguments[key] = yield from self._unquoted(pairs, key, schema)
        return arguments

    def _unquoted(self, pairs: Pairs, key: str, schema: Schema) -> Reading[object]:
        if not (yield from self._cursor.take(pairs.string_open)):
            yield from self._cursor.need(pairs.value_open)
            return self._whole_literal((yield from self._text(pairs)))
        text = yield from self._text(pairs)
        if pairs.string_open != pairs.value_open:
            return text
        return self._typed(text, ArgumentTypes(schema, key))

    def _text(self, pairs: Pairs) -> Reading[str]:
        """It ends at a closing marker that another argument follows, or the end of the call."""
        cursor = self._cursor
        closer = pairs.value_close.strip()
        opener = pairs.key_open.strip()
        padding = pairs.value_close[: pairs.value_close.index(closer)]
        start = cursor.position
        while True:
            end = cursor.position
            if (yield from cursor.take_exactly(closer)):
                if (yield from cursor.sees([pairs.separator + pairs.key_open, *self._calls.close])):
                    break
                # It is the string's own text only if the template would not have written it so.
                if MARK.search(closer) or "".join(cursor.characters[end - len(padding) : end]) == padding:
                    raise MalformedError
            elif opener and (yield from cursor.take_exactly(opener)):  # the model has left a closing marker out
                raise MalformedError
            else:
                yield from cursor.advance()
        leading_padding = pairs.string_open.removeprefix(pairs.string_open.rstrip())
        text = "".join(cursor.characters[start:end])
        return self._spell(text.removeprefix(leading_padding).removesuffix(padding))

    def _typed(self, text: str, types: ArgumentTypes) -> object:
        """The text is another kind of value if it reads as one that the schema allows, and else a string."""
        if types.allowed <= {"string"}:
            return text
        if "string" not in types.allowed:
            return self._whole_literal(text)
        if text in types.listed:
            return text
        with suppress(MalformedError):
            value = self._whole_literal(text)
            if type_of(value) != "string" and any(is_of_type(value, kind) for kind in types.allowed):
                return value
        return text

    def _whole_literal(self, text: str) -> object:
        cursor = Cursor()
        cursor.characters += text.strip()
        cursor.has_ended = True
        try:
            next(self._literal(cursor))
        except StopIteration as finished:
            if cursor.position == len(cursor.characters):
                return finished.value
        raise MalformedError

    def _literal(self, cursor: Cursor, is_json: bool = False, quote: str = "") -> Reading[object]:
        """One JSON value. Unless `is_json`, it may have Python's spellings, bare keys and the template's own quotes."""
        pieces: list[str] = []  # of the same value as JSON
        depth = 0
        while depth > 0 or not pieces:
            yield from cursor.skip_space()
            character = yield from cursor.peek()
            if quote and quote not in PLAIN_QUOTES and (yield from cursor.take_exactly(quote)):
                pieces.append((yield from self._string_up_to(cursor, quote)))
            elif character == '"' or (character == "'" and not is_json):
                pieces.append((yield from self._escaped_string(cursor)))
            elif character and character in "{}[],:":
                depth += _NESTING.get(character, 0)
                pieces.append((yield from cursor.advance()))
            else:
                word = yield from cursor.read_while(lambda each: is_word(each) or each in "+$")
                if not word:
                    raise MalformedError
                is_key = depth > 0 and (yield from cursor.sees(":"))
                if not is_json:
                    word = json.dumps(word) if is_key else _PYTHON_WORDS.get(word, word)
                pieces.append(word)
            if depth > DEEPEST:
                raise MalformedError
        return _loaded(" ".join(pieces), is_json)

    def _string_up_to(self, cursor: Cursor, quote: str) -> Reading[str]:
        characters = []
        while not (yield from cursor.take_exactly(quote)):
            characters.append((yield from cursor.advance()))
        return json.dumps(self._spell("".join(characters)))

    def _escaped_string(self, cursor: Cursor) -> Reading[str]:
        quote = yield from cursor.advance()
        pieces: list[str] = []
        while True:
            character = yield from cursor.advance()
            if character == quote:
                return '"' + "".join(pieces) + '"'
            if character != "\\":
                spelled = self._spell(character)
                pieces.append(spelled.replace("\\", "\\\\").replace('"', '\\"'))
                continue
            escaped = yield from cursor.advance()
            pieces.append("'" if escaped == quote == "'" else character + escaped)


def fits_key(character: str, pairs: Pairs) -> bool:
    if pairs.quote:
        return is_word(character) or character in "$@"
    return character not in (pairs.value_open.strip()[0], "\n") and not MARK.match(character)


def _loaded(text: str, is_json: bool) -> object:
    try:
        value = json.loads(text, strict=is_json)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # Python reads NaN, 1e999 and half a character
    except ValueError:
        raise MalformedError from None
    return value
