"""Writes a grammar in llguidance's dialect of Lark. Each method gives an expression to use in a rule."""

import json
import re
from collections.abc import Iterable, Sequence

from twostroke.errors import RequestError
from twostroke.text.replies.marks import MARK, NUMBER, WORD, Marks, before_marks
from twostroke.text.schema_grammar import json_rule

ANY_TEXT = "/(?s:.*)/"
_WILDCARDS = {WORD: "/[a-zA-Z0-9]{1,9}/", NUMBER: "/[0-9]{1,3}/"}
_MOST_JSON = 2**22  # characters of schemas. Each argument that is enforced apart repeats the definitions.
_PIECES = re.compile(f"({MARK.pattern}|{WORD}|{NUMBER})")


class Lark:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._names: dict[str, str] = {}  # of the rules and terminals, by their bodies
        self._json_size = 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())])

    def one_of(self, choices: Sequence[str]) -> str:
        if not choices:
            raise RequestError("no value fits one of its schemas.")
        body = " | ".join(choice.strip() or '""' for choice in choices)
        return self._names.setdefault(f"({body})", f"rule_{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(body, f"TERMINAL_{len(self._names)}")

    def json(self, schema: object) -> str:
        body = json_rule(schema)
        self._json_size += len(body)
        if self._json_size > _MOST_JSON:
            raise RequestError(f"the schemas come to more than {_MOST_JSON:,} characters. Give smaller ones.")
        return self._names.setdefault(body, f"rule_{len(self._names)}")

    def marker(self, marked: str) -> str:
        pieces = []
        for piece in filter(None, _PIECES.split(marked)):
            if MARK.match(piece):
                pieces.append(f"<[{self._marks.token(piece)}]>")
            else:
                pieces.append(_WILDCARDS.get(piece) or json_literal(piece))
        return " ".join(pieces)

    def text_up_to(self, closer: str, shapes: Iterable[str] = (), without: Iterable[str] = ()) -> str:
        """Text that has each of the `shapes` and holds none of the markers `without`, and then the closer."""
        conditions = [ANY_TEXT, *shapes]
        for marker in (closer, *without):
            if marker.strip() and not MARK.search(marker):  # text never holds a control token
                conditions.append(f"~({ANY_TEXT} {json_literal(marker.strip())} {ANY_TEXT})")
        text = " & ".join(conditions)
        # The lexer never goes back, so the closer's own text must be part of the same terminal.
        plain = before_marks(closer)
        terminal = self.terminal(f"({text}) {json_literal(plain)}" if plain else text)
        return f"{terminal} {self.marker(closer.removeprefix(plain))}"


def json_literal(value: object) -> str:
    """As llguidance spells it, which escapes DEL too."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
