"""Renders a conversation with the model's own template. A template is a stranger's text, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from twostroke.bundle.manifest import Manifest
from twostroke.errors import RequestError, summary


def render(manifest: Manifest, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    templates = manifest.chat_templates
    name = "tool_use" if variables.get("tools") and "tool_use" in templates else "default"
    if name not in templates:
        raise RequestError("this model has no chat template. Use generate, or export an instruction-tuned model.")
    well_formed = isinstance(messages, list | tuple) and all(
        isinstance(each, Mapping) and "role" in each and ("content" in each or "tool_calls" in each)
        for each in messages
    )
    if not well_formed or not messages:
        raise RequestError('messages is a list of at least one {"role": ..., "content": ...}.')
    defaults = {**manifest.special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return _compiled(templates[name]).render({**defaults, **variables, "messages": messages})
    except Exception as error:  # a template can raise whatever its expressions do
        raise RequestError(f"the model's chat template failed: {summary(error)}.") from error


class _Generation(Extension):
    """Templates mark the assistant's turns for training. Here the mark means nothing."""

    tags = {"generation"}  # noqa: RUF012 (jinja's own declaration)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.globals |= {"raise_exception": raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    sandbox.filters["tojson"] = _to_json  # jinja's escapes HTML
    return sandbox.from_string(template)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)
