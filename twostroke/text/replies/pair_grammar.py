"""The grammar of arguments that are not written as JSON. llguidance still enforces each value that can be."""

import json
import re
from collections.abc import Callable, Iterable

from twostroke.errors import RequestError
from twostroke.text.replies.arguments import PLAIN_QUOTES, fits_key
from twostroke.text.replies.cursor import is_word
from twostroke.text.replies.format import Pairs
from twostroke.text.replies.lark import Lark
from twostroke.text.schemas import DEFINITIONS, Schema, alternatives, constraints, lists_its_keys

_OBJECT = {"type", "properties", "required", "additionalProperties"}
_STRING = {"type", "enum", "minLength", "maxLength"}
# These say nothing about a string. They come with one from a schema that has a list of types.
_NOT_OF_STRINGS = {*_OBJECT, "minimum", "maximum", "multipleOf", "items", "minItems", "maxItems"}
_DEEPEST = 4  # lists and objects in the template's own notation. Below that they are JSON, which is read too.
_MOST_PROPERTIES = 128  # each is a rule inside the one before, which llguidance follows by recursion
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)')
# Text that would be read as a value of each type, or that starts as one does.
_SEEMS = {
    "null": r"/\s*(null|None)\s*/",
    "boolean": r"/\s*(true|false|True|False)\s*/",
    "integer": r"/\s*[-0-9](?s:.*)/",
    "number": r"/\s*[-0-9](?s:.*)/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}
_WORDS: dict[str, list[object]] = {"null": [None], "boolean": [True, False]}
_NOT_JSON = "as this chat template does not write arguments as JSON"


class PairGrammar:
    def __init__(self, lark: Lark, pairs: Pairs, root: Schema) -> None:
        self._lark = lark
        self._pairs = pairs
        self._root = root
        self._literals: dict[tuple[int, int], str] = {}  # by a schema's id and depth: references reach one many times

    def arguments(self) -> str:
        unknown = set(constraints(self._root)) - _OBJECT
        if unknown:
            raise RequestError(f"{min(unknown)} is not supported, {_NOT_JSON}. Remove it.")
        if _OTHER_REFERENCE.search(json.dumps(self._root, skipkeys=True, default=repr)):
            raise RequestError(f"a $ref must point into $defs, {_NOT_JSON}.")
        if not lists_its_keys(self._root):
            raise RequestError(f"each required key must be in properties, {_NOT_JSON}.")
        return self._members(self._root, self._pairs.separator, self._pair)

    def _members(self, schema: Schema, separator: str, member: Callable[[str, object], str]) -> str:
        """The properties in their order, each optional one there or not, with a separator between any two."""
        lark = self._lark
        required = set(schema.get("required", []))
        from_here = ""  # the properties from this one on, when none has been written yet
        after_one = ""  # the same, when one has
        properties = list(schema.get("properties", {}).items())
        if len(properties) > _MOST_PROPERTIES:
            raise RequestError(f"an object may have {_MOST_PROPERTIES} properties at most, {_NOT_JSON}.")
        if self._pairs.sorts_keys:
            properties.sort(key=lambda item: str(item[0]).lower())
        for key, value in reversed(properties):
            written = f"{member(key, value)} {after_one}"
            separated = f"{lark.marker(separator)} {written}"
            from_here = lark.one_of([written] if key in required else [written, from_here])
            after_one = lark.one_of([separated] if key in required else [separated, after_one])
        return from_here

    def _pair(self, key: str, schema: object) -> str:
        lark = self._lark
        pairs = self._pairs
        if not isinstance(key, str) or not key or key != key.strip() or not all(fits_key(each, pairs) for each in key):
            raise RequestError(f"this chat template cannot write the key {key!r}. Rename it.")
        if pairs.quote:
            value = f"{lark.marker(pairs.value_open)} {self._literal(schema, 0)} {lark.marker(pairs.value_close)}"
        else:
            value = self._unquoted(schema)
        return f"{lark.marker(pairs.key_open + key)} {value}"

    def _unquoted(self, schema: object) -> str:
        lark = self._lark
        pairs = self._pairs
        closer = pairs.value_close.rstrip()
        allowed = alternatives(schema, self._root)
        choices = []
        for each in allowed:
            kind = str(each["type"])
            unknown = set(each) - _STRING - _NOT_OF_STRINGS
            if kind == "string" and unknown:
                raise RequestError(f"{min(unknown)} is not supported in a string, {_NOT_JSON}. Remove it.")
            if kind == "string":
                shapes = _shapes(each)
                if pairs.string_open == pairs.value_open and "enum" not in each:
                    shapes += [f"~{_SEEMS[other['type']]}" for other in allowed if str(other["type"]) in _SEEMS]
                choices.append(f"{lark.marker(pairs.string_open)} {lark.text_up_to(closer, shapes, [pairs.key_open])}")
            elif _is_word(each):  # a string may start so, and the lexer cannot tell which it is until the closer
                choices.append(f"{lark.marker(pairs.value_open)} {lark.text_up_to(closer, [_words(each)])}")
            else:
                choices.append(f"{lark.marker(pairs.value_open)} {self._json(each)} {lark.marker(closer)}")
        return f"{lark.one_of(choices)} {lark.marker(pairs.value_close.removeprefix(closer))}"

    def _literal(self, schema: object, depth: int) -> str:
        if depth > _DEEPEST:
            return self._json(schema)
        place = (id(schema), depth)
        if place not in self._literals:
            choices = [self._one_literal(each, depth) for each in alternatives(schema, self._root)]
            self._literals[place] = self._lark.one_of(choices)
        return self._literals[place]

    def _one_literal(self, schema: Schema, depth: int) -> str:
        lark = self._lark
        quote = self._pairs.quote
        if _is_word(schema):
            return _words(schema)
        if quote in PLAIN_QUOTES:
            return self._json(schema)
        if schema["type"] == "string" and _STRING.issuperset(schema):
            return f"{lark.marker(quote)} {lark.text_up_to(quote, _shapes(schema))}"
        if schema["type"] == "array" and set(schema) == {"type", "items"} and isinstance(schema["items"], dict):
            item = self._literal(schema["items"], depth + 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        if schema["type"] == "object" and _OBJECT.issuperset(schema) and _has_bare_keys(schema):

            def member(key: str, value: object) -> str:
                return f"{lark.marker(key + ':')} {self._literal(value, depth + 1)}"

            return f'"{{" {self._members(schema, ",", member)} "}}"'
        return self._json(schema)

    def _json(self, schema: object) -> str:
        definitions = {name: self._root[name] for name in DEFINITIONS if name in self._root}
        return self._lark.json(constraints(schema) | definitions)


def _is_word(schema: Schema) -> bool:
    return str(schema["type"]) in _WORDS and not set(schema) - _STRING - _NOT_OF_STRINGS


def _words(schema: Schema) -> str:
    """In Python's spelling too. A model that may not write its `True` would be as likely to write `false`."""
    values = schema.get("enum", _WORDS[schema["type"]])
    return _any_of([spell(value) for value in values for spell in (json.dumps, str)])


def _any_of(texts: Iterable[str]) -> str:
    return "(" + " | ".join(json.dumps(text, ensure_ascii=False) for text in texts) + ")"


def _shapes(schema: Schema) -> list[str]:
    shapes = []
    if "enum" in schema:
        shapes.append(_any_of(schema["enum"]))
    bounds = [schema.get("minLength", 0), schema.get("maxLength", "")]
    if any(type(bound) is not int for bound in bounds if bound != ""):
        raise RequestError("minLength and maxLength must be whole numbers.")
    if bounds != [0, ""]:
        shapes.append(f"/(?s:.{{{bounds[0]},{bounds[1]}}})/")
    return shapes


def _has_bare_keys(schema: Schema) -> bool:
    if not lists_its_keys(schema) or not schema.get("properties"):
        return False
    return all(isinstance(key, str) and key and all(map(is_word, key)) for key in schema["properties"])
