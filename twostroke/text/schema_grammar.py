"""A caller's JSON schema in the forms that llguidance takes: as text, and as a rule of a grammar."""

import json
from typing import Any

from twostroke.errors import RequestError, summary
from twostroke.text.schema_depth import check_depth
from twostroke.text.values import plain_data, too_deep

# Free whitespace would let a model pad a document until its tokens ran out.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def schema_text(schema: Any) -> str:
    try:
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):  # pydantic's
            schema = schema.model_json_schema()
        elif isinstance(schema, str):
            schema = json.loads(schema)
    except RecursionError:
        raise too_deep("json_schema") from None
    except Exception as error:  # pydantic's errors share no narrower base with json's
        raise RequestError(f"json_schema cannot be used: {summary(error)}.") from error
    if not isinstance(schema, dict | bool):
        raise RequestError("json_schema is a dict, its JSON text, or a pydantic class.")
    copied = plain_data(schema, "json_schema")
    check_depth(copied)
    try:
        return json.dumps(copied, allow_nan=False, default=repr)
    except (TypeError, ValueError) as error:
        raise RequestError(f"json_schema cannot be used: {summary(error)}.") from error


def json_rule(schema: object, sort_keys: bool = False) -> str:
    """The body of a rule in a Lark grammar, for a value that fits the schema."""
    plain = json.loads(schema_text(schema))
    if isinstance(plain, bool):
        plain = {"allOf": [plain]}
    own_layout = plain.get("x-guidance")
    plain["x-guidance"] = LAYOUT | (own_layout if isinstance(own_layout, dict) else {})
    return f"%json {json.dumps(plain, sort_keys=sort_keys)}"
