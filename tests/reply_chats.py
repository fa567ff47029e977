"""A chat under each template, whose replies are written and read without a model."""

from datetime import datetime
from functools import cache

import pytest

from tests.reply_templates import TEMPLATES, reply_tokenizer
from twostroke.bundle.manifest import TextSettings
from twostroke.text.chat import ChatEncoder, Conversation
from twostroke.text.codec import Codec
from twostroke.text.replies.expect import expected_reply
from twostroke.text.replies.stream import ReplyStream
from twostroke.text.template import compiled

QUESTION = [{"role": "user", "content": "?"}]
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}, "tag": {"enum": ["a", "b"]}}, "required": ["x"]}
TIDE = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "port": {"type": "string", "minLength": 1, "maxLength": 12},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"enum": ["1", 2, "high"]},
        "size": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 100}]},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}},
    },
    "required": ["port"],
    "$defs": {"place": PLACE | {"additionalProperties": False}},
}
each_template = pytest.mark.parametrize("form", TEMPLATES)


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}


TOOLS = [tool("tide", TIDE), tool("tide_now")]


class Chat:
    """A question under a template, which is given as its source or by its name in TEMPLATES."""

    def __init__(self, source, codec=None, is_json=False, **arguments):
        self.source = TEMPLATES.get(source, source)
        self.codec = codec or plain_codec()
        self.arguments = {"tools": TOOLS} | arguments
        encoder = encoder_of(self.source, self.codec)
        conversation = Conversation(QUESTION, self.arguments)
        self.prompt = encoder.encode(conversation)
        self.expected = expected_reply(conversation, encoder, self.codec, self.prompt, is_json)

    def written(self, content="", reasoning="", calls=()):
        """A reply, as the template itself writes it after the prompt."""
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning, "thinking": reasoning}
        message["tool_calls"] = [{"id": "abc123xyz", "function": vars(call)} for call in calls]
        pieces = compiled(self.source).render({"messages": [*QUESTION, message], **self.arguments}, datetime.now())
        return "".join(pieces).removeprefix(self.codec.decode(self.prompt))

    def tokens(self, text):
        """What is between « and » is spelled in ordinary tokens."""
        pieces = text.replace("»", "«").split("«")
        tokens = []
        for index, piece in enumerate(pieces):
            tokens += self.codec.encode_as_text(piece) if index % 2 else self.codec.encode(piece).ids
        return tokens

    def stream(self, **options):
        return ReplyStream(self.expected, self.codec, self.prompt, **options)

    def read(self, text, **options):
        """The same from the usual tokens, and from a token for each byte."""
        usual = self.tokens(text)
        by_byte = []
        for token in usual:
            spelling = self.codec.tokenizer.id_to_token(token)
            by_byte += [token] if token in self.codec.added_tokens else map(self.codec.tokenizer.token_to_id, spelling)
        found = []
        for tokens in usual, by_byte:
            stream = self.stream(**options)
            answer = ""
            for count, token in enumerate(tokens, 1):
                if not stream.stopped:
                    answer += stream.push(token, last=count == len(tokens))
            found.append((answer, "".join(stream.reasoning), stream.tool_calls))
        assert found[0] == found[1]
        return found[0]


@cache
def plain_codec():
    return Codec(reply_tokenizer(), TextSettings())


@cache
def encoder_of(source, codec):
    return ChatEncoder(codec, {"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
