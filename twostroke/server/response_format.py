"""OpenAI's ways to ask for JSON."""

from typing import Any

from twostroke.server.fields import Fields


class NamedSchema(Fields, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | bool = True
    strict: bool | None = None  # the schema is enforced either way


class PlainText(Fields, tag="text"):
    pass


class JsonObject(Fields, tag="json_object"):
    pass


class JsonSchema(Fields, tag="json_schema"):
    json_schema: NamedSchema


ResponseFormat = PlainText | JsonObject | JsonSchema


def schema_of(response_format: ResponseFormat | None) -> dict[str, Any] | bool | None:
    if isinstance(response_format, JsonSchema):
        return response_format.json_schema.schema
    return {"type": "object"} if isinstance(response_format, JsonObject) else None
