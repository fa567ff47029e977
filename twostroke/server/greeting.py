"""What a server prints once it is ready."""

import ipaddress
import json
import shlex

from twostroke.bundle.manifest import Bundle, DecoderManifest, EncoderManifest, Encoding
from twostroke.server.models import bundles_by_name
from twostroke.server.settings import Settings


def greeting(settings: Settings, host: str, port: int) -> str:
    """With a request to paste into a shell."""
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        host = "127.0.0.1" if address.version == 4 else "::1"
    url = f"http://[{host}]:{port}/v1" if address.version == 6 else f"http://{host}:{port}/v1"
    bundles = bundles_by_name(settings)
    name = next(iter(bundles))
    route, body = _example(Bundle.open(bundles[name]))
    key = ' -H "Authorization: Bearer $OPENAI_API_KEY"' if settings.api_keys else ""
    return (
        f"Serving {', '.join(bundles)} at {url}. Try:\n\n"
        f"curl {shlex.quote(f'{url}/{route}')} -H 'Content-Type: application/json'{key} \\\n"
        f"  -d {shlex.quote(json.dumps({'model': name, **body}))}\n"
    )


def _example(bundle: Bundle) -> tuple[str, dict[str, object]]:
    question = "What is a two-stroke engine?"
    match bundle.manifest:
        case DecoderManifest(chat_templates=templates) if templates:
            return "chat/completions", {"messages": [{"role": "user", "content": question}], "max_tokens": 64}
        case DecoderManifest():
            return "completions", {"prompt": "A two-stroke engine is"}
        case EncoderManifest(encoding=encoding) if encoding.scores and _takes_no_pairs(encoding):
            return "predict", {"input": [[{"role": "user", "content": question}]]}
        case EncoderManifest(encoding=encoding) if encoding.head or encoding.scores:
            return "rerank", {"query": question, "documents": ["Tea is a drink.", "It fires at every turn."]}
    return "embeddings", {"input": question}


def _takes_no_pairs(encoding: Encoding) -> bool:
    return encoding.recipe.chat is not None and "pair" in encoding.recipe.chat.refusals
