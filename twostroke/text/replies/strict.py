"""Whether the arguments of a call that no grammar has guided fit their schema."""

from decimal import Decimal
from functools import cache
from typing import Any

from twostroke.errors import RequestError
from twostroke.text.replies.lark import json_literal
from twostroke.text.schema_grammar import json_rule
from twostroke.text.schemas import Schema


class ArgumentCheck:
    """llguidance takes an object's keys only in its schema's order, so the keys of both are sorted."""

    def __init__(self, schema: Schema) -> None:
        import llguidance

        schema = {name: value for name, value in schema.items() if name != "x-guidance"}  # the layout is ours
        grammar = f"start: {json_rule(schema, sort_keys=True)}"
        self._matcher = llguidance.LLMatcher(_bytes(), grammar, log_level=0)
        if self._matcher.is_error():
            raise RequestError(f"{self._matcher.get_error().splitlines()[0]}.")

    def __call__(self, arguments: dict[str, Any]) -> bool:
        text = _as_json(arguments)
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def _as_json(value: object) -> str:
    """As llguidance spells it: 3.0 is the integer 3, and a number with bounds has no exponent."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(key)}: {_as_json(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else format(Decimal(repr(value)), "f")
    return json_literal(value)


@cache
def _bytes() -> Any:
    """A vocabulary with a token for each byte."""
    import llguidance

    return llguidance.LLTokenizer("byte")
