"""Names a request's conversation by its opening, which every later turn repeats."""

import hashlib
import json
from typing import Any

from twostroke.server.exchange import Json

# A bare prompt has no turns. What a shorter one loses by moving to another replica costs little to compute again.
_OPENING_CHARACTERS = 256
_OPENING_TOKENS = 64


def conversation_id(tenant: str, body: Json, route: str) -> str:
    """Empty where no cache is reused. The body is not checked yet, so any shape must do."""
    match route:
        case "/v1/chat/completions":
            opening = _first_turn(body.get("messages"))
        case "/v1/responses":
            opening = _first_turn([{"content": body.get("instructions")}, *_items(body.get("input"))])
        case "/v1/completions":
            opening = _start(body.get("prompt"))
        case _:
            return ""
    parts = [tenant, body.get("model"), body.get("cache_salt"), body.get("prompt_cache_key") or opening]
    plain = [part if isinstance(part, str) else None for part in parts]
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def _items(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [{"role": "user", "content": given}]


def _first_turn(messages: Any) -> str:
    """Up to the user's first message: a system prompt alone would send all of an application's users to one replica."""
    texts = []
    for message in _items(messages):
        if isinstance(message, dict):
            texts.append(_text(message.get("content")))
            if message.get("role") == "user":
                break
    return "".join(texts)


def _text(content: Any) -> str:
    if isinstance(content, list):
        pieces = [part.get("text") for part in content if isinstance(part, dict)]
    else:
        pieces = [content]
    return "".join(piece for piece in pieces if isinstance(piece, str))


def _start(prompt: Any) -> str:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    first = prompt[0] if is_batch else prompt
    if isinstance(first, list):
        return str([token for token in first[:_OPENING_TOKENS] if isinstance(token, int)])
    return first[:_OPENING_CHARACTERS] if isinstance(first, str) else ""
